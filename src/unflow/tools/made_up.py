"""Inputs that fit a signature, for a user who has none at hand. They are the same for the same seed."""

import base64
import io
import math
from collections.abc import Iterable

import numpy as np

from unflow import dtypes, proto
from unflow.core.prims.examples import Feature, parse_examples
from unflow.core.values import Apply, Block
from unflow.dtypes import Array, DType
from unflow.errors import InputError
from unflow.model.entry import Entry
from unflow.signatures import Signature, TensorSpec

_LENGTH = 16
_IMAGE_SIDE = 64
_MOST_VALUES = 1 << 28
_IMAGE_FORMATS = {
    "DecodeJpeg": "JPEG",
    "DecodeImage": "JPEG",
    "DecodePng": "PNG",
    "DecodeBmp": "BMP",
    "DecodeGif": "GIF",
}


def make_up(signature: Signature, entry: Entry, batch: int, seed: int) -> list[Array]:
    """A value for each of the entry's feeds."""
    rng = np.random.default_rng(seed)
    values: list[Array] = []
    texts = []
    for name, spec in signature.inputs.items():
        if name in signature.defaults:
            values.append(signature.defaults[name])
        elif spec.components:
            values += _composite(rng, spec, _shape(name, spec, batch))
        else:
            texts += [len(values)] if spec.dtype == dtypes.string else []
            values.append(_dense(rng, spec.dtype, _shape(name, spec, batch)))
    # The program shows what is done with each string.
    if texts and (plan := entry.variant_for(values).plan):
        for position in texts:
            values[position] = _strings(rng, values[position], _users(plan.block, position))
    return values


def _shape(name: str, spec: TensorSpec, batch: int) -> tuple[int, ...]:
    declared = spec.shape if spec.shape is not None else () if spec.dtype == dtypes.bool_ else (None,)
    length = _IMAGE_SIDE if len(declared) == 4 else _LENGTH
    shape = tuple((length if axis else batch) if size is None else size for axis, size in enumerate(declared))
    if math.prod(shape) > _MOST_VALUES and spec.layout != "sparse":
        raise InputError(f"input {name!r}, of shape {list(shape)}, is too large to make up")
    return shape


def _dense(rng: np.random.Generator, dtype: DType | None, shape: tuple[int, ...]) -> Array:
    """Small values, since an integer may be an index or a length and a string may be a number."""
    dtype = dtypes.float32 if dtype is None else dtype
    if dtype == dtypes.string:
        return np.array([b"%d" % each for each in rng.integers(0, 10, math.prod(shape))], object).reshape(
            shape
        )
    if dtype == dtypes.bool_:  # A lone flag is mostly `is_training`.
        return np.asarray(rng.random(shape) < (0.5 if shape else 0))
    if dtypes.is_integer(dtype):
        high = 256 if dtype == dtypes.uint8 else 2
        return np.asarray(rng.integers(0 if len(shape) > 1 else 1, high, shape), dtype)
    return np.asarray(rng.random(shape) if shape else 1.0).astype(dtype)  # And a lone float `keep_prob`.


def _composite(rng: np.random.Generator, spec: TensorSpec, shape: tuple[int, ...]) -> list[Array]:
    """One value in each row."""
    rows = shape[0] if shape else 1
    if spec.layout == "sparse":
        indices = np.zeros((rows, len(shape)), np.int64)
        indices[:, :1] = np.arange(rows)[:, None]
        return [indices, _dense(rng, spec.dtype, (rows,)), np.array(shape, np.int64)]
    splits = [np.arange(rows + 1, dtype=part.dtype) for part in spec.components[1:]]
    return [_dense(rng, spec.dtype, (rows, *shape[len(splits) + 1 :])), *splits]


def _users(block: Block, position: int) -> list[Apply]:
    """The operations that depend on a param."""
    reached, users = {block.params[position]}, []
    for apply in block.applies:
        if not reached.isdisjoint(apply.inputs()):
            reached.update(apply.outputs)
            users += [apply, *(each for inner in apply.blocks for each in inner.walk())]
    return users


def _strings(rng: np.random.Generator, digits: Array, users: list[Apply]) -> Array:
    parsers = [apply for apply in users if apply.primitive is parse_examples]
    features = [feature for apply in parsers for feature in apply.params["layout"].features]
    ops = dict.fromkeys(apply.node.op for apply in users)
    image_format = next((_IMAGE_FORMATS[op] for op in ops if op in _IMAGE_FORMATS), None)
    if not features and not image_format:
        return digits
    items = [_example(rng, features) if features else _image(rng, image_format) for _ in digits.flat]
    items = list(map(base64.urlsafe_b64encode, items)) if "DecodeBase64" in ops else items
    return np.array(items, object).reshape(digits.shape)


def _example(rng: np.random.Generator, features: Iterable[Feature]) -> bytes:
    example = proto.Example()
    for feature in features:
        values = _dense(rng, feature.dtype, (1, math.prod(feature.shape or ()))).ravel().tolist()
        stored = example.features.feature[feature.key.decode(errors="replace")]
        kind = {"f": "float_list", "i": "int64_list", "O": "bytes_list"}[feature.dtype.kind]
        getattr(stored, kind).value[:] = values
    return example.SerializeToString(deterministic=True)


def _image(rng: np.random.Generator, image_format: str | None) -> bytes:
    from PIL import Image

    encoded = io.BytesIO()
    Image.fromarray(_dense(rng, dtypes.uint8, (_IMAGE_SIDE, _IMAGE_SIDE, 3))).save(encoded, image_format)
    return encoded.getvalue()
