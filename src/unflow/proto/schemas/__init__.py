"""Builds message classes from the descriptor sets that scripts/generate_protos.py writes here."""

import os
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.descriptor import Descriptor
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

# Private, because TensorFlow and ONNX put messages of the same names into the default pool.
POOL = descriptor_pool.DescriptorPool()


def load(set_name: str, module: str) -> dict[str, Any]:
    """Add a descriptor set to the pool. Returns its messages, enums, enum values and services by name."""
    with open(os.path.join(os.path.dirname(__file__), f"{set_name}.binpb"), "rb") as stream:
        files = descriptor_pb2.FileDescriptorSet.FromString(stream.read()).file
    names: dict[str, Any] = {}
    for source in files:
        file = POOL.AddSerializedFile(source.SerializeToString())
        if file.package == "google.protobuf":
            continue
        for name, message in file.message_types_by_name.items():
            names[name] = _build_class(message)
            names[name].__module__ = module
        for name, enum in file.enum_types_by_name.items():
            names[name] = EnumTypeWrapper(enum)
            names.update(names[name].items())
        names.update(file.services_by_name)
    return names


def _build_class(descriptor: Descriptor) -> type:
    built = message_factory.GetMessageClass(descriptor)
    for nested in descriptor.nested_types:
        setattr(built, nested.name, _build_class(nested))
    return built
