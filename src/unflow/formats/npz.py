"""Reads and writes NumPy's npz files, in pieces and without pickles.

What an npy header cannot say is in the member's ZIP comment, which NumPy passes over: a dtype such as
bfloat16, and the zero bytes that end a string.
"""

import contextlib
import json
import math
import operator
import tokenize
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from unflow import dtypes, proto
from unflow.dtypes import Array, DType
from unflow.errors import FileError, UnsupportedError
from unflow.formats import slices
from unflow.formats.checkpoint import (
    PIECE_BYTES,
    Checkpoint,
    StoredTensor,
    Streamed,
    raw_bytes,
    read_pieces,
    type_name,
)
from unflow.formats.files import size_of
from unflow.proto.arrays import count_elements

_MAX_FIELD_BYTES = 65535
_MAX_DEFLATE_RATIO = 1032


class NpzFile(Checkpoint):
    """The arrays of an npz file, read as a checkpoint."""

    prefix: Path

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        most_bytes = _MAX_DEFLATE_RATIO * size_of(path)
        with self._reading("its list of tensors"):
            self._archive = zipfile.ZipFile(path)
        for member in sorted(self._archive.infolist(), key=lambda member: member.filename):
            name = member.filename.removesuffix(".npy")
            with self._reading(f"tensor {name!r}"), self._archive.open(member) as stream:
                shape, _, dtype = read_header(stream)
                if dtype.hasobject:
                    raise UnsupportedError(
                        f"tensor {name!r} of {path} is a pickle, which is not safe to read"
                    )
                size = stream.tell() + count_elements(shape) * max(dtype.itemsize, 1)
                if size != member.file_size or size > most_bytes:
                    raise ValueError("its size does not fit its shape")
                datatype = _datatype(member, dtype)
            self._tensors[name] = StoredTensor(datatype, shape, {slices.whole(shape): member})

    @contextlib.contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except (FileError, UnsupportedError, MemoryError):
            raise
        except Exception as error:  # zipfile, its codecs and NumPy's parser of headers raise a dozen kinds.
            raise FileError(f"{self.prefix} is damaged, or is not an npz file: {what}: {error}") from None

    def _stream_part(self, name: str, part: Any, dtype: DType, count: int) -> Iterator[Array]:
        with self._reading(f"tensor {name!r}"), self._archive.open(part) as stream:
            shape, by_columns, stored = read_header(stream)
            pieces = read_pieces(stream, self.prefix, stored, count)
            if count and (by_columns or dtype.hasobject):
                whole = np.concatenate(list(pieces))
                pieces = iter([whole.reshape(shape, order="F").ravel() if by_columns else whole])
            for piece in pieces:
                if dtype.hasobject:
                    yield _strings(piece, _notes(part).get("zeros", ()))
                else:
                    yield piece.view(dtype) if stored.kind == "V" else piece.astype(dtype, copy=False)


def _strings(stored: Array, zeros: Iterable[tuple[int, int]]) -> Array:
    """Convert stored strings to bytes. `zeros` gives the index and count of trailing zeros that NumPy cut."""
    strings = (np.strings.encode(stored) if stored.dtype.kind == "U" else stored).astype(object)
    for index, count in zeros:
        strings[index] += bytes(min(count, max(0, stored.itemsize - len(strings[index]))))
    return strings


def read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, DType]:
    """An npy array's shape, whether it is in Fortran's order, and its dtype. Damage is a ValueError."""
    try:
        first = npy.read_magic(stream) == (1, 0)
        shape, by_columns, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(stream)
    except (ValueError, SyntaxError, TypeError, RecursionError, tokenize.TokenError):
        raise ValueError("its header cannot be parsed") from None
    return tuple(map(int, shape)), by_columns, dtype  # NumPy lets True pass for a size.


def _notes(member: zipfile.ZipInfo) -> dict[str, Any]:
    return json.loads(member.comment) if member.comment.startswith(b"{") else {}


def _datatype(member: zipfile.ZipInfo, stored: DType) -> int:
    noted = _notes(member).get("datatype")
    if noted is None:
        return dtypes.to_datatype(stored)
    dtype = dtypes.from_datatype(operator.index(noted))
    if dtype.hasobject or stored not in (dtype, np.dtype(f"V{dtype.itemsize}")):
        raise ValueError(f"its comment names {type_name(noted)}, and its header {stored}")
    return noted


def write_npz(stream: IO[bytes], tensors: Sequence[Streamed]) -> None:
    for tensor in tensors:
        if tensor.datatype in (proto.DT_VARIANT, proto.DT_RESOURCE) or "\0" in tensor.name:
            raise UnsupportedError(
                f"npz cannot hold tensor {tensor.name!r}, of {type_name(tensor.datatype)}. Drop it"
            )
        if len(f"{tensor.name}.npy".encode()) > _MAX_FIELD_BYTES:
            raise UnsupportedError(f"npz cannot hold a name as long as {tensor.name[:40]!r}... Rename it")
    with zipfile.ZipFile(stream, "w") as archive:
        for tensor in tensors:
            member = zipfile.ZipInfo(f"{tensor.name}.npy")
            stored, pieces, notes = _stored(tensor)
            member.comment = json.dumps(notes, separators=(",", ":")).encode() if notes else b""
            if len(member.comment) > _MAX_FIELD_BYTES:
                raise UnsupportedError(
                    f"npz cannot hold tensor {tensor.name!r}: too many strings end in a zero byte"
                )
            with archive.open(member, "w", force_zip64=True) as out:
                npy.write_array_header_1_0(
                    out, {"descr": stored.str, "fortran_order": False, "shape": tensor.shape}
                )
                out.writelines(map(raw_bytes, pieces))


def _stored(tensor: Streamed) -> tuple[DType, Iterator[Array], dict[str, Any]]:
    if tensor.datatype == proto.DT_STRING:
        items = [item for piece in tensor.pieces for item in piece.tolist()]
        dtype = np.dtype(f"S{max([1, *map(len, items)])}")
        step = math.ceil(PIECE_BYTES / dtype.itemsize)
        pieces = (np.array(items[start : start + step], dtype) for start in range(0, len(items), step))
        zeros = [
            (at, len(item) - len(item.rstrip(b"\0"))) for at, item in enumerate(items) if item[-1:] == b"\0"
        ]
        return dtype, pieces, {"zeros": zeros} if zeros else {}
    is_numpys = tensor.dtype.type.__module__ == "numpy"
    is_plain = is_numpys and dtypes.to_datatype(tensor.dtype) == tensor.datatype
    dtype = tensor.dtype if is_numpys else np.dtype(f"V{tensor.dtype.itemsize}")
    return dtype, tensor.pieces, {} if is_plain else {"datatype": tensor.datatype}
