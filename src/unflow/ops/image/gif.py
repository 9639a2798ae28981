"""GIF frames as TensorFlow has them: each is drawn over the last, whatever disposal it asks for.

Pillow's reader composes frames as a browser does, so the blocks are read here and Pillow only
expands their codes.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from unflow.core.prims.resize import check_pixels
from unflow.dtypes import Array, uint8
from unflow.errors import Error

_EXTENSION, _IMAGE, _END, _GRAPHIC_CONTROL = 0x21, 0x2C, 0x3B, 0xF9
_HAS_PALETTE, _INTERLACED = 0x80, 0x40


class _Frame(NamedTuple):
    left: int
    top: int
    width: int
    height: int
    interlaced: bool
    palette: bytes
    transparent: int
    codes: bytes


def _palette(data: bytes, offset: int, flags: int) -> tuple[bytes, int]:
    end = offset + (6 << (flags & 7) if flags & _HAS_PALETTE else 0)
    return data[offset:end], end


def _after_blocks(data: bytes, offset: int) -> int:
    while data[offset]:
        offset += data[offset] + 1
    return offset + 1


def _frames(data: bytes) -> Iterator[_Frame]:
    shared, offset = _palette(data, 13, data[10])
    transparent = -1
    while data[offset] != _END:
        if data[offset] == _EXTENSION:
            if data[offset + 1] == _GRAPHIC_CONTROL and data[offset + 3] & 1:
                transparent = data[offset + 6]
            offset = _after_blocks(data, offset + 2)
        elif data[offset] == _IMAGE:
            left, top, width, height, flags = struct.unpack_from("<4HB", data, offset + 1)
            own, start = _palette(data, offset + 10, flags)
            offset = _after_blocks(data, start + 1)
            interlaced = bool(flags & _INTERLACED)
            yield _Frame(left, top, width, height, interlaced, own or shared, transparent, data[start:offset])
            transparent = -1
        else:
            raise Error(f"the GIF has a block of unknown kind at byte {offset}")


def decode(data: bytes, all_frames: bool) -> Array:
    """[frames, height, width, 3], as high and as wide as the largest frame."""
    from PIL import Image

    frames = list(_frames(data))
    if not frames or not all(frame.width and frame.height and frame.palette for frame in frames):
        raise Error("the GIF has no frame, an empty one, or one without colours")
    height, width = max(frame.height for frame in frames), max(frame.width for frame in frames)
    frames = frames if all_frames else frames[:1]
    check_pixels(len(frames), height, width)
    pixels = np.zeros((len(frames), height, width, 3), uint8)
    for number, frame in enumerate(frames):
        if number:
            pixels[number] = pixels[number - 1]
        size, codes = (frame.width, frame.height), frame.codes
        image = Image.frombytes("L", size, codes[1:], "gif", codes[0], frame.interlaced, -1)
        area = pixels[number, frame.top : frame.top + frame.height, frame.left : frame.left + frame.width]
        indices = np.asarray(image)[: area.shape[0], : area.shape[1]]
        palette, shown = np.frombuffer(frame.palette, uint8).reshape(-1, 3), indices != frame.transparent
        if indices.max(initial=0, where=shown) >= len(palette):
            raise Error(f"the GIF uses a colour beyond the {len(palette)} of its palette")
        np.copyto(area, palette.take(indices, 0, mode="clip"), where=shown.all() or shown[..., None])
    return pixels
