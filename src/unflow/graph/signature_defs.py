"""Reads SignatureDefs. Where one disagrees with the graph's placeholders, the graph wins."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping

from unflow import dtypes
from unflow.graph.nodes import Graph, decode_shape, parse_port, placeholder_shape
from unflow.graph.pruning import PLACEHOLDERS
from unflow.proto import (
    DT_INT32,
    DT_INT64,
    GraphDef,
    MetaGraphDef,
    SignatureDef,
    TensorInfo,
    TypeSpecProto,
    to_array,
)
from unflow.signatures import Signature, Signatures, TensorSpec

INIT_SIGNATURE = "__saved_model_init_op"
_NOT_CALLABLE = (INIT_SIGNATURE, "__saved_model_train_op")


def read_signatures(meta_graph: MetaGraphDef, graph: Graph) -> Signatures:
    stored = sorted(meta_graph.signature_def.items())
    return Signatures(
        {
            name: _signature(name, each, graph, meta_graph.graph_def)
            for name, each in stored
            if name not in _NOT_CALLABLE
        }
    )


def declared(spec: TensorSpec, graph: Graph, producer: int) -> TensorSpec:
    """`spec` with the dtype of its placeholder, if it is one, and with that one's shape if it had none."""
    if spec.components:
        return dataclasses.replace(
            spec, components=tuple(declared(c, graph, producer) for c in spec.components)
        )
    name = spec.tensor.partition(":")[0]
    if name not in graph or (node := graph[name]).op not in PLACEHOLDERS or parse_port(spec.tensor).position:
        return spec
    shape = placeholder_shape(node, producer) if spec.shape is None else spec.shape
    datatype = (
        dtypes.without_ref(node.raw_attr("dtype").type) if "dtype" in node.attr_names() else spec.datatype
    )
    return dataclasses.replace(spec, datatype=datatype, shape=shape)


def _signature(name: str, message: SignatureDef, graph: Graph, graph_def: GraphDef) -> Signature:
    producer = graph_def.versions.producer
    inputs = {key: declared(read_spec(info), graph, producer) for key, info in sorted(message.inputs.items())}
    return Signature(
        name,
        inputs=inputs,
        outputs={key: read_spec(info) for key, info in sorted(message.outputs.items())},
        method_name=message.method_name,
        defaults={key: to_array(tensor) for key, tensor in message.defaults.items()},
        row_splits=_row_splits(inputs, graph_def),
    )


def _row_splits(inputs: Mapping[str, TensorSpec], graph_def: GraphDef) -> dict[str, tuple[str, ...]]:
    """TensorFlow 2 exports a ragged `x` as its values `x` and its row splits `x_1`, `x_2` and so on.

    Those names may also be chance. The traced function tells: it names each part of one argument `x`.
    """

    def may_be_splits(name: str) -> bool:
        spec = inputs.get(name)
        return spec is not None and spec.datatype in (DT_INT32, DT_INT64) and spec.shape == (None,)

    found: dict[str, tuple[str, ...]] = {}
    likely = [name for name, spec in inputs.items() if spec.first_size is None and may_be_splits(f"{name}_1")]
    for function in graph_def.library.function if likely else ():
        named = (each.attr.get("_user_specified_name") for each in function.arg_attr.values())
        parts = Counter(attr.s for attr in named if attr)
        for name in likely:
            others = tuple(f"{name}_{number}" for number in range(1, parts[name.encode()]))
            if others and all(map(may_be_splits, others)) and f"{name}_{len(others) + 1}" not in inputs:
                found[name] = others
    return found


def read_spec(info: TensorInfo) -> TensorSpec:
    datatype = dtypes.without_ref(info.dtype)
    shape = decode_shape(info.tensor_shape) if info.HasField("tensor_shape") else None
    if info.HasField("coo_sparse"):
        names = info.coo_sparse
        rank = None if shape is None else len(shape)
        components: tuple[TensorSpec, ...] = (
            TensorSpec(names.indices_tensor_name, DT_INT64, (None, rank)),
            TensorSpec(names.values_tensor_name, datatype, (None,)),
            TensorSpec(names.dense_shape_tensor_name, DT_INT64, (rank,)),
        )
        return TensorSpec("", datatype, shape, "sparse", components)
    if info.HasField("composite_tensor") and info.composite_tensor.components:
        components = tuple(map(read_spec, info.composite_tensor.components))
        type_spec = info.composite_tensor.type_spec
        state = type_spec.type_state.tuple_value.values
        if state and state[0].HasField("tensor_shape_value"):
            shape = decode_shape(state[0].tensor_shape_value)
        if type_spec.type_spec_class == TypeSpecProto.SPARSE_TENSOR_SPEC and len(components) == 3:
            return TensorSpec("", components[1].datatype, shape, "sparse", components)
        if type_spec.type_spec_class == TypeSpecProto.RAGGED_TENSOR_SPEC:
            return TensorSpec("", components[0].datatype, shape, "ragged", components)
    return TensorSpec(info.name, datatype, shape)
