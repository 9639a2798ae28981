"""Listing, checking, comparing, converting and writing checkpoints, in bounded memory."""

import contextlib
import fnmatch
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from unflow import dtypes, proto
from unflow._process.terminal import counted, in_bytes, is_utf8, table
from unflow.dtypes import Array, DType
from unflow.errors import Error, FileError, InputError
from unflow.formats.bundle_writer import write_bundle
from unflow.formats.checkpoint import PIECE_BYTES, Checkpoint, Streamed, type_name
from unflow.formats.checkpoint_files import BUNDLE_SUFFIX
from unflow.formats.files import StrPath
from unflow.formats.replacing import replacing
from unflow.formats.weights import read_checkpoint
from unflow.signatures import format_shape
from unflow.tools.comparing import Difference, Tolerance, compare_values

__all__ = ["check", "convert", "diff", "list_tensors", "read_checkpoint", "summarize", "write_checkpoint"]

OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_DATATYPES = {type_name(number): number for number in proto.DataType.values() if number}
_DATATYPES = {name: dtypes.without_ref(number) for name, number in _DATATYPES.items()}
_FIRST_VALUES = 20


@dataclass
class TensorEntry:
    name: str
    dtype: str
    shape: tuple[int, ...]
    size: int | None
    """In bytes; None for strings and variants, whose size only reading would tell."""


def list_tensors(checkpoint: Checkpoint, patterns: Sequence[str] = ()) -> list[TensorEntry]:
    """The tensors that match any of the shell patterns, or all. No tensor is read."""
    entries = []
    for name in _matching(checkpoint, patterns) if patterns else checkpoint:
        datatype, shape = checkpoint.spec(name)
        entries.append(TensorEntry(name, type_name(datatype), shape, _size(datatype, shape)))
    return sorted(entries, key=lambda entry: entry.name)


def format_tensors(entries: Sequence[TensorEntry], indent: str = "") -> list[str]:
    rows = [
        (e.dtype, format_shape(e.shape), "" if e.size is None else in_bytes(e.size), e.name) for e in entries
    ]
    return table(rows, {2}, indent)


def format_total(entries: Sequence[TensorEntry]) -> str:
    values = sum(math.prod(entry.shape) for entry in entries)
    size = sum(entry.size or 0 for entry in entries)
    return f"{counted(len(entries), 'tensor')}, {counted(values, 'value')}, {in_bytes(size)}"


def _size(datatype: int, shape: tuple[int, ...]) -> int | None:
    with contextlib.suppress(Error):
        if not (dtype := dtypes.from_datatype(datatype)).hasobject:
            return math.prod(shape) * dtype.itemsize
    return None


def _matching(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """A pattern that matches nothing is a slip, and is refused."""
    found: dict[str, None] = {}
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matches = [name for name in names if name == pattern or fnmatch.fnmatchcase(name, pattern)]
        if not matches:
            hint = "" if "*" in pattern else f". A pattern matches whole names: try {f'*{pattern}*'!r}"
            raise InputError(f"no tensor matches {pattern!r}{hint}", code="NOT_FOUND")
        found |= dict.fromkeys(matches)
    return list(found)


@contextlib.contextmanager
def _reader(
    checkpoint: Checkpoint, names: Iterable[str], progress: bool
) -> Iterator[Callable[[str], Iterator[Array]]]:
    """`checkpoint.pieces`, with a progress bar if that is wanted."""
    if not progress:
        yield checkpoint.pieces
        return
    from tqdm import tqdm

    def pieces(name: str) -> Iterator[Array]:
        for piece in checkpoint.pieces(name):
            bar.update(0 if piece.dtype.hasobject else piece.nbytes)
            yield piece

    total = sum(_size(*checkpoint.spec(name)) or 0 for name in names)
    with tqdm(total=total, unit="B", unit_scale=True, leave=False) as bar:
        yield pieces


@dataclass
class Summary(TensorEntry):
    first_values: list[Any]
    statistics: dict[str, float]
    """For real numbers: min, max, mean and std of the finite values, and how many are zero or not finite."""


def summarize(checkpoint: Checkpoint, entry: TensorEntry, values: int = _FIRST_VALUES) -> Summary:
    first: list[Any] = []
    count = zeros = 0
    low, high, mean, squares = math.inf, -math.inf, 0.0, 0.0
    dtype = dtypes.from_datatype(checkpoint.spec(entry.name)[0])
    is_real = not dtype.hasobject and dtype.kind != "c"
    for piece in checkpoint.pieces(entry.name):
        first += piece[: values - len(first)].tolist()
        if is_real:
            with np.errstate(all="ignore"):
                wide = piece.astype(np.float64)
                if not len(wide := wide[np.isfinite(wide)]):
                    continue
                low, high, zeros = min(low, wide.min()), max(high, wide.max()), zeros + int((wide == 0).sum())
                # Chan's rule, which does not cancel as a sum of squares would.
                shift, total = wide.mean() - mean, count + len(wide)
                squares += wide.var() * len(wide) + shift**2 * count * len(wide) / total
                mean, count = mean + shift * len(wide) / total, total
    statistics = {"min": low, "max": high, "mean": mean, "std": math.sqrt(squares / count)} if count else {}
    statistics = {key: float(value) for key, value in statistics.items()}
    if is_real:
        statistics |= {"zeros": zeros, "not_finite": math.prod(entry.shape) - count}
    return Summary(**vars(entry), first_values=first, statistics=statistics)


def check(checkpoint: Checkpoint, *, progress: bool = False) -> dict[str, str]:
    """Read every tensor. Returns what is wrong with each one that is damaged."""
    faults = {}
    with _reader(checkpoint, checkpoint, progress) as pieces:
        for name in checkpoint:
            try:
                for _ in pieces(name):
                    pass
            except FileError as error:
                faults[name] = str(error)
    return faults


@dataclass
class Diff:
    only_in_first: list[str]
    only_in_second: list[str]
    changed: dict[str, Difference]
    same: int

    @property
    def agree(self) -> bool:
        return not (self.only_in_first or self.only_in_second or self.changed)

    def __str__(self) -> str:
        rows = [("-", name, "only in the first") for name in self.only_in_first]
        rows += [("+", name, "only in the second") for name in self.only_in_second]
        rows += [("~", name, str(difference)) for name, difference in self.changed.items()]
        return "\n".join(
            [*table(rows, indent=""), f"{counted(self.same, 'tensor')} the same, {len(rows):,} not"]
        )


def diff(
    first: Checkpoint, second: Checkpoint, *, rtol: float = 0, atol: float = 0, progress: bool = False
) -> Diff:
    """Compare by name. With a tolerance, tensors may differ in their dtype, as they do after a cast."""
    common = sorted(first.keys() & second.keys())
    changed = {}
    with _reader(first, common, progress) as pieces:
        for name in common:
            specs = (datatype, shape), (other_datatype, other_shape) = first.spec(name), second.spec(name)
            difference = Difference()
            if shape != other_shape or (datatype != other_datatype and not (rtol or atol)):
                difference.detail = " against ".join(f"{type_name(t)} {format_shape(s)}" for t, s in specs)
            else:
                for a, b in _in_step(pieces(name), second.pieces(name)):
                    difference.add(compare_values(a, b, Tolerance(rtol, atol), shape, difference.count))
            if difference.detail:
                changed[name] = difference
    only_in = (sorted(one.keys() - other.keys()) for one, other in ((first, second), (second, first)))
    return Diff(next(only_in), next(only_in), changed, len(common) - len(changed))


def _in_step(first: Iterator[Array], second: Iterator[Array]) -> Iterator[tuple[Array, Array]]:
    b = np.empty(0)
    for a in first:
        while len(a):
            b = b if len(b) else next(second)
            size = min(len(a), len(b))
            yield a[:size], b[:size]
            a, b = a[size:], b[size:]
    for _ in second:  # Its checksum comes last.
        pass


def write_checkpoint(
    prefix: StrPath, tensors: Mapping[str, Any] | Iterable[tuple[str, Any]], *, overwrite: bool = False
) -> None:
    """Write a tensor bundle that TensorFlow restores. An interrupted write leaves the old one whole.

    `tensors` maps names to arrays, or yields such pairs; only one is needed at a time. A `prefix`
    that ends in `.safetensors` or `.npz` gets that format.
    """
    if isinstance(tensors, Checkpoint):
        streams = (Streamed(name, *tensors.spec(name), tensors.pieces(name)) for name in tensors)
    else:
        streams = (
            _streamed(*pair) for pair in (tensors.items() if isinstance(tensors, Mapping) else tensors)
        )
    _write(prefix, streams, overwrite)


def _streamed(name: str, value: Any) -> Streamed:
    if not isinstance(name, str):
        raise InputError(f"a tensor's name must be a str, not {name!r}")
    try:
        array = np.asarray(value, object) if isinstance(value, str | bytes) else _as_array(value)
        if array.dtype.names and array.dtype.names[0] in _DATATYPES:  # TensorFlow's quantised types.
            datatype, array = _DATATYPES[array.dtype.names[0]], array[array.dtype.names[0]]
        elif array.size and all(isinstance(item, proto.VariantTensorDataProto) for item in array.flat):
            datatype = proto.DT_VARIANT
        else:
            datatype = dtypes.to_datatype(array.dtype)
        if datatype == proto.DT_STRING:
            items = [item.encode() if isinstance(item, str) else item for item in array.ravel().tolist()]
            if odd := [item for item in items if not isinstance(item, bytes)]:
                raise ValueError(f"it holds a {type(odd[0]).__name__}, which is no number and no string")
            return Streamed(name, datatype, array.shape, iter([np.array(items, object)]))
    except (Error, ValueError) as error:
        raise InputError(f"tensor {name!r} cannot be written: {error}") from None
    dtype = dtypes.from_datatype(datatype)
    step = PIECE_BYTES // dtype.itemsize
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    pieces = (flat[start : start + step].astype(dtype, copy=False) for start in range(0, array.size, step))
    return Streamed(name, datatype, array.shape, pieces)


def _as_array(value: Any) -> Array:
    # An `S` array would drop trailing zero bytes, and make strings of numbers.
    first = value
    while isinstance(first, list | tuple) and first:
        first = first[0]
    try:
        array = np.asarray(value, object if isinstance(first, str | bytes) else None)
    except ValueError:
        raise InputError("its rows differ in length or in depth") from None
    return np.asarray(value, object) if array.dtype.kind in "SU" else array


def _write(destination: StrPath, tensors: Iterable[Streamed], overwrite: bool) -> None:
    text = re.sub(BUNDLE_SUFFIX, "", os.path.expanduser(destination))
    if not os.path.basename(text) or "\0" in text or os.path.isdir(text):
        raise InputError(
            f"{text!r} is not a checkpoint's prefix, such as {os.path.join(text, 'model.ckpt')!r}"
        )
    path = Path(text).absolute()
    if path.suffix.lower() == ".safetensors":
        from unflow.formats.safetensors import write_safetensors as write
    elif path.suffix.lower() == ".npz":
        from unflow.formats.npz import write_npz as write
    else:
        write_bundle(path, tensors, overwrite)
        return
    with replacing(path, overwrite) as stream:
        named: dict[str, Streamed] = {}
        for tensor in tensors:
            if not is_utf8(tensor.name):
                raise InputError(f"a {path.suffix} file needs names in UTF-8, unlike {tensor.name!r}")
            if named.setdefault(tensor.name, tensor) is not tensor:
                raise InputError(f"two tensors are named {tensor.name!r}")
        write(stream, list(named.values()))


def convert(
    source: Checkpoint,
    destination: StrPath,
    *,
    keep: Sequence[str] = (),
    drop: Sequence[str] = (),
    cast: Mapping[str, str] | None = None,
    rename: Sequence[tuple[str, str]] = (),
    overwrite: bool = False,
    progress: bool = False,
) -> dict[str, str]:
    """Copy to a bundle, a `.safetensors` or an `.npz`. Returns the new name of each tensor that was kept.

    `keep`, `drop` and the keys of `cast` are shell patterns of the old names. A cast to a float touches
    floats only, and one to an integer, integers. `rename` has the arguments of `re.sub`, applied in turn.
    """
    kept = set(_matching(source, keep) if keep else source)
    kept = kept.union({OBJECT_GRAPH} & source.keys()).difference(_matching(source, drop))
    names = _renamed([name for name in source if name in kept], rename)
    casts = _casts(source, list(names), cast or {})
    with _reader(source, names, progress) as pieces:

        def streamed(old: str) -> Streamed:
            datatype, shape = source.spec(old)
            values = pieces(old)
            if old in casts:
                datatype, values = casts[old], _cast(old, values, dtypes.from_datatype(casts[old]))
            elif old == OBJECT_GRAPH and names != {name: name for name in source}:
                values = (np.array([_relinked(item, names) for item in piece], object) for piece in values)
            return Streamed(names[old], datatype, shape, values)

        _write(destination, map(streamed, names), overwrite)
    return names


def _renamed(kept: list[str], rules: Sequence[tuple[str, str]]) -> dict[str, str]:
    names = {name: name for name in kept}
    for pattern, replacement in rules:
        try:
            if not any(re.search(pattern, new) for old, new in names.items() if old != OBJECT_GRAPH):
                raise InputError(f"no tensor's name matches the regular expression {pattern!r}")
            names |= {
                old: re.sub(pattern, replacement, new) for old, new in names.items() if old != OBJECT_GRAPH
            }
        except (re.error, IndexError, OverflowError) as error:
            raise InputError(f"cannot rename {pattern!r} to {replacement!r}: {error}") from None
    owners: dict[str, str] = {}
    for old, new in names.items():
        if owners.setdefault(new, old) != old:
            raise InputError(f"both {owners[new]!r} and {old!r} would be named {new!r}")
    return names


def _family(dtype: DType) -> str:
    return "f" if dtypes.is_float(dtype) else "i" if dtypes.is_integer(dtype) else dtype.kind


def _casts(source: Checkpoint, names: list[str], rules: Mapping[str, str]) -> dict[str, int]:
    casts: dict[str, int] = {}
    for pattern, target in rules.items():
        family = _family(dtypes.from_datatype(_DATATYPES[target])) if target in _DATATYPES else ""
        if family not in ("f", "i", "c"):
            raise InputError(f"cannot cast to {target!r}: name a dtype such as float16, bfloat16 or int32")
        matches = _matching(names, [pattern])
        alike = [name for name in matches if _family(dtypes.from_datatype(source.spec(name)[0])) == family]
        if not alike:
            raise InputError(f"no tensor that matches {pattern!r} holds the same kind of number as {target}")
        casts |= dict.fromkeys(alike, _DATATYPES[target])
    return casts


def _cast(name: str, pieces: Iterator[Array], dtype: DType) -> Iterator[Array]:
    for piece in pieces:
        with np.errstate(all="ignore"):
            narrow = piece.astype(dtype)
            lost = narrow != piece if dtypes.is_integer(dtype) else np.isfinite(piece) != np.isfinite(narrow)
            if dtype.itemsize == 1 and dtypes.is_float(dtype):  # Some of these stop at their largest value.
                lost |= np.abs(narrow.astype(np.float64)) < np.abs(piece.astype(np.float64)) / 2 - 1
        if lost.any():
            raise InputError(f"tensor {name!r} holds {piece[lost][0]}, which does not fit in {dtype}")
        yield narrow


def _relinked(stored: bytes, names: Mapping[str, str]) -> bytes:
    """An object graph that follows the tensors' new names, and forgets those that were dropped."""
    try:
        graph = proto.TrackableObjectGraph.FromString(stored)
    except (DecodeError, TypeError):
        raise FileError(f"the object graph is damaged. Drop the tensor {OBJECT_GRAPH}") from None
    emptied = set()
    for number, node in enumerate(graph.nodes):
        for position, attribute in reversed(list(enumerate(node.attributes))):
            key = attribute.checkpoint_key
            if key in names:
                attribute.checkpoint_key = names[key]
            elif attribute.name == "VARIABLE_VALUE":  # A table's key is only the start of its tensors' names.
                del node.attributes[position]
                emptied.add(number)
    for node in graph.nodes:
        for position, slot in reversed(list(enumerate(node.slot_variables))):
            if slot.slot_variable_node_id in emptied:
                del node.slot_variables[position]
    return graph.SerializeToString()
