"""The base of all checkpoint formats, which hold named tensors, each stored whole or in slices."""

import contextlib
import difflib
import math
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from unflow import dtypes
from unflow.dtypes import Array, DType
from unflow.errors import Error, FileError, UnsupportedError
from unflow.formats import slices
from unflow.formats.files import StrPath
from unflow.formats.slices import Region, Shape
from unflow.proto import DataType, TensorShapeProto, VersionDef
from unflow.proto.arrays import canonical_bools, count_elements

PIECE_BYTES = 4 << 20
ALIGNMENT = 64
_FORMAT_VERSION = 1  # Of both formats.


@dataclass(slots=True)
class StoredTensor:
    """A tensor's entry in a checkpoint's index."""

    datatype: int
    shape: Shape
    parts: dict[Region, Any] = field(default_factory=dict)  # Each format's own note of where a part is.


class Streamed(NamedTuple):
    """A tensor on its way to a file. Its `pieces` are vectors that hold its values in order."""

    name: str
    datatype: int
    shape: Shape
    pieces: Iterator[Array]

    @property
    def dtype(self) -> DType:
        return dtypes.from_datatype(self.datatype)


class Checkpoint(Mapping[str, Array]):
    """A mapping from names to tensors. Each look-up reads and verifies a new array. It is thread-safe."""

    has_checksums = True
    unpacked: object = None
    """For a checkpoint in an archive, what keeps its files from being deleted."""
    # A Mapping would compare by reading everything.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(self, prefix: StrPath) -> None:
        self.prefix = prefix
        """A `Path`, unless it ends in a slash, which that would drop."""
        self._tensors: dict[str, StoredTensor] = {}

    def __repr__(self) -> str:
        return f"<Checkpoint {self.prefix}: {len(self)} tensors>"

    def __len__(self) -> int:
        return len(self._tensors)

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> Array:
        if name not in self._tensors:
            raise KeyError(name)
        return self.read(name)

    def spec(self, name: str) -> tuple[int, Shape]:
        """A tensor's data type number and shape, without reading it."""
        tensor = self._find(name)
        return tensor.datatype, tensor.shape

    def read(self, name: str, shape_and_slice: str = "") -> Array:
        """A tensor, or the part of it that a slice in RestoreV2's notation names, however it was saved."""
        tensor, wanted = self._find(name), self.region(name, shape_and_slice)
        with self._needing_memory(name):
            return canonical_bools(self._read_region(name, tensor, wanted))

    def region(self, name: str, shape_and_slice: str) -> Region:
        """The part of a tensor that a slice in RestoreV2's notation names. Without one, it is the whole."""
        shape = self._find(name).shape
        try:
            return slices.parse_spec(shape_and_slice, shape) if shape_and_slice else slices.whole(shape)
        except Error as error:
            raise Error(f"tensor {name!r} of {self.prefix}: {error}") from None

    def pieces(self, name: str, shape_and_slice: str = "") -> Iterator[Array]:
        """A tensor's values in order, a few megabytes at a time. A bad checksum is raised after the last.

        Strings, and a variable that was sliced on another axis than its first, come in one piece.
        """
        tensor, wanted = self._find(name), self.region(name, shape_and_slice)
        overlaps = {each: slices.intersect(each, wanted) for each in sorted(tensor.parts)}
        needed = {region: common for region, common in overlaps.items() if common is not None}
        are_rows = all(region[1:] == wanted[1:] for region in needed)
        if not (needed and are_rows and _tile(list(needed.values()), math.prod(slices.shape_of(wanted)))):
            yield self.read(name, shape_and_slice).reshape(-1)
            return
        dtype, row = dtypes.from_datatype(tensor.datatype), math.prod(slices.shape_of(wanted)[1:])
        with self._needing_memory(name):
            for region, common in needed.items():
                count = math.prod(slices.shape_of(region))
                start, stop = ((at - region[0][0]) * row for at in common[0]) if region else (0, 1)
                for piece in self._stream_part(name, tensor.parts[region], dtype, count):
                    if stop > 0 and start < len(piece):
                        yield canonical_bools(piece[max(start, 0) : stop])
                    start, stop = start - len(piece), stop - len(piece)

    # A format overrides one of the next two, or both.

    def _read_part(self, name: str, part: Any, out: Array) -> None:
        """Fill `out`, which is contiguous and has the part's size and dtype."""
        rest = out.reshape(-1)
        for piece in self._stream_part(name, part, out.dtype, out.size):
            rest[: len(piece)] = piece
            rest = rest[len(piece) :]

    def _stream_part(self, name: str, part: Any, dtype: DType, count: int) -> Iterator[Array]:
        out = allocate_aligned((count,), dtype)
        self._read_part(name, part, out)
        yield out

    @contextlib.contextmanager
    def _needing_memory(self, name: str) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            shape = list(self._tensors[name].shape)
            message = f"tensor {name!r} of {self.prefix}, of shape {shape}, does not fit in memory"
            raise Error(message, code="RESOURCE_EXHAUSTED") from None

    def _find(self, name: str) -> StoredTensor:
        if name not in self._tensors:
            close = difflib.get_close_matches(name, self._tensors, n=1, cutoff=0.8)
            hint = f"; the closest is {close[0]!r}" if close else ""
            raise FileError(f"the checkpoint {self.prefix} has no tensor {name!r}{hint}", code="NOT_FOUND")
        return self._tensors[name]

    def _read_region(self, name: str, tensor: StoredTensor, wanted: Region) -> Array:
        dtype = dtypes.from_datatype(tensor.datatype)
        shape = slices.shape_of(wanted)
        if wanted in tensor.parts:
            out = allocate_aligned(shape, dtype)
            self._read_part(name, tensor.parts[wanted], out)
            return out

        overlaps = {region: common for region in tensor.parts if (common := slices.intersect(region, wanted))}
        if not _tile(list(overlaps.values()), math.prod(shape)):
            raise FileError(f"the slices of tensor {name!r} in {self.prefix} leave a gap or overlap")
        out = allocate_aligned(shape, dtype)
        for region, common in overlaps.items():
            target = out[slices.index_within(wanted, common)]
            if common == region and target.flags.c_contiguous:
                self._read_part(name, tensor.parts[region], target)
            else:
                target[...] = self._read_region(name, tensor, region)[slices.index_within(region, common)]
        return out


def type_name(datatype: int) -> str:
    """The name of a data type in TensorFlow's Python API, such as float32, string or qint8."""
    datatype = dtypes.without_ref(datatype)
    if datatype not in DataType.values():
        return f"type {datatype}"
    name = DataType.Name(datatype).removeprefix("DT_").lower()
    return {"float": "float32", "double": "float64", "half": "float16", "invalid": "any"}.get(name, name)


def raw_bytes(values: Array) -> memoryview:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


def read_pieces(stream: IO[bytes], path: Path, dtype: DType, count: int) -> Iterator[Array]:
    """Yield `count` values from a stream, a few megabytes at a time."""
    step = math.ceil(PIECE_BYTES / max(dtype.itemsize, 1))
    for start in range(0, count, step):
        size = min(step, count - start) * dtype.itemsize
        data = stream.read(size)
        if len(data) < size:
            raise FileError(f"{path} was cut short while it was being read")
        yield np.frombuffer(data, dtype)


def checked_shape(declared: TensorShapeProto) -> Shape:
    """A stored shape as a tuple, after checking that an array could have it."""
    shape = tuple([dim.size for dim in declared.dim[:]])
    count_elements(shape)
    return shape


def check_version(path: Path, version: VersionDef) -> None:
    if version.min_consumer > _FORMAT_VERSION or _FORMAT_VERSION in version.bad_consumers:
        raise UnsupportedError(f"{path} is in version {version.producer} of its format, which is too new")


def allocate_aligned(shape: Shape, dtype: DType) -> Array:
    """An uninitialised array, aligned for vector instructions."""
    if dtype.hasobject:
        return np.empty(shape, dtype)
    memory = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % ALIGNMENT)


def _tile(regions: list[Region], size: int) -> bool:
    """Whether the regions are disjoint and have `size` elements in all."""
    if sum(math.prod(slices.shape_of(region)) for region in regions) != size:
        return False
    if len(regions) < 2:
        return True
    # Sorted by their start on the axis that is cut most, only those that start before one stops can meet it.
    axis = max(range(len(regions[0])), key=lambda axis: len({region[axis] for region in regions}))
    starts, stops = np.array(sorted(regions, key=operator.itemgetter(axis))).transpose(2, 0, 1)
    for index, end in enumerate(np.searchsorted(starts[:, axis], stops[:, axis])):
        rivals = slice(index + 1, end)
        if ((starts[rivals] < stops[index]) & (starts[index] < stops[rivals])).all(axis=1).any():
            return False
    return True
