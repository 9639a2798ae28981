"""JPEG pixels as TensorFlow has them.

TensorFlow pairs libjpeg's fast transform with its smooth upsampling. Pillow cannot, and so differs
in most pixels; simplejpeg can.
"""

from __future__ import annotations

import contextlib
import io
import struct
from typing import Any, NamedTuple

import numpy as np

from unflow.core.prims.resize import check_pixels
from unflow.dtypes import Array, int32, uint8, uint16
from unflow.errors import Error, UnsupportedError

_COMMON_SAMPLING = {(1, 1), (2, 1), (2, 2), (1, 2), (4, 1)}
_ROUNDING = {(2, 1): (1, 2), (1, 2): (1, 2), (2, 2): (8, 7)}
"""What libjpeg adds at even and at odd places, for each factor across and down that it smooths."""
_END_OF_IMAGE = b"\xff\xd9"
_BLOCK = 8
_DENSITY_OFFSET = 13


class Settings(NamedTuple):
    ratio: int = 1
    fancy_upscaling: bool = True
    try_recover_truncated: bool = False
    acceptable_fraction: float = 1.0
    dct_method: str = ""


def _header(data: bytes) -> Any:
    from PIL.JpegImagePlugin import JpegImageFile

    return JpegImageFile(io.BytesIO(data))


def shape(data: bytes) -> tuple[int, int, int]:
    header = _header(data)
    return header.height, header.width, header.layers


def _usual(data: bytes, channels: int, settings: Settings) -> Array | None:
    """A whole picture of a common kind. For a small one, Pillow's header takes longer than the pixels."""
    import simplejpeg

    if channels == 4 or settings.ratio != 1 or not data.endswith(_END_OF_IMAGE):
        return None
    try:
        height, width, stored, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):
        return None
    if stored not in ("YCbCr", "Gray"):
        return None
    check_pixels(height, width)
    return _decoded(data, "GRAY" if channels == 1 or (not channels and stored == "Gray") else "RGB", settings)


def decode(data: bytes, channels: int, settings: Settings, window: Array | None = None) -> Array:
    """`window` is the top, left, height and width of the part that is wanted."""
    if window is None and (usual := _usual(data, channels, settings)) is not None:
        return usual
    header = _header(data)
    if channels == 4 or (channels, header.layers) == (1, 4):
        raise Error(f"a JPEG of {header.layers} components cannot be decoded to {channels} channels")
    check_pixels(header.height, header.width)
    size = -(-header.height // settings.ratio), -(-header.width // settings.ratio)
    rows, columns = _parts(window, *size)
    if data.find(_END_OF_IMAGE, header.fp.tell()) < 0:
        pixels = decode(data + _END_OF_IMAGE, channels, settings, window)
        if settings.try_recover_truncated:  # What is missing is grey here, and arbitrary in TensorFlow.
            return pixels
        present = max(_rows_present(data, header, size, settings) - rows.start, 0)
        if present < len(pixels) * min(settings.acceptable_fraction, 1):
            raise Error(f"the JPEG data ends early, after {present} of {len(pixels)} rows")
        pixels[present:] = 0
        return pixels
    grey = (channels or header.layers) == 1
    sampling = [(across, down) for _, across, down, _ in header.layer]
    common = len(sampling) == 1 or (
        sampling[0] in _COMMON_SAMPLING and sampling[1:] in ([(1, 1)] * 2, [(1, 1), (1, 1), sampling[0]])
    )
    # libjpeg smooths a cropped image's colour as if nothing lay beside the crop.
    cut = window is not None and sampling[0][0] == 2 and settings.fancy_upscaling and settings.ratio == 1
    if common and (grey or not cut):
        colour_space = "CMYK" if header.layers == 4 else "GRAY" if grey else "RGB"
        pixels = _whole(data, header, colour_space, settings)[rows, columns]
    else:
        pixels = _from_planes(data, header, sampling, grey, columns, settings)[rows]
    if header.layers < 4:
        return pixels
    light = (pixels if "adobe" in header.info else 255 - pixels).astype(uint16)
    return (light[..., :3] * light[..., 3:] // 255).astype(uint8)


def _rows_present(data: bytes, header: Any, size: tuple[int, int], settings: Settings) -> int:
    """How many rows libjpeg gives before it runs out of data. It leaves the others as they were."""
    from PIL import Image

    if "progressive" in header.info:
        raise Error("the JPEG data ends early")
    canvases = [Image.new(header.mode, size[::-1], colour) for colour in (0, 255)]
    for canvas in canvases:
        with contextlib.suppress(ValueError):
            canvas.frombytes(data, "jpeg", header.mode, "", settings.ratio, not settings.fancy_upscaling)
    first, second = (np.asarray(canvas.crop((0, 0, 1, size[0])).getchannel(0)) for canvas in canvases)
    return int((first == second).sum())


def _parts(window: Array | None, rows: int, columns: int) -> tuple[slice, slice]:
    if window is None:
        return slice(0, rows), slice(0, columns)
    if window.shape != (4,):
        raise Error(f"the crop window must have shape [4], not {list(window.shape)}")
    top, left, height, width = window.tolist()
    if not (0 <= top < top + height <= rows and 0 <= left < left + width <= columns):
        raise Error(f"the crop window {window.tolist()} is empty or leaves the image of {rows} x {columns}")
    return slice(top, top + height), slice(left, left + width)


def _whole(data: bytes, header: Any, colour_space: str, settings: Settings) -> Array:
    """The result may have rows to spare."""
    height, width = header.height, header.width
    if settings.ratio > 1 and max(height, width) < _BLOCK:
        # simplejpeg infers the ratio from the size, which takes a whole block to be unambiguous.
        at = data.rindex(struct.pack(">HHB", height, width, header.layers), 0, header.fp.tell())
        data, height = data[:at] + _BLOCK.to_bytes(2) + data[at + 2 :], _BLOCK
    height, width = (-(-side // settings.ratio) if settings.ratio > 1 else 0 for side in (height, width))
    return _decoded(data, colour_space, settings, height, width)


def _decoded(data: bytes, colour_space: str, settings: Settings, height: int = 0, width: int = 0) -> Array:
    import simplejpeg

    fast, coarse = settings.dct_method != "INTEGER_ACCURATE", not settings.fancy_upscaling
    return simplejpeg.decode_jpeg(data, colour_space, fast, coarse, height, width, strict=False)


def _from_planes(
    data: bytes, header: Any, sampling: list[tuple[int, int]], grey: bool, columns: slice, settings: Settings
) -> Array:
    """For what simplejpeg cannot do: Pillow gives the stored planes, which are smoothed and mixed here."""
    from PIL import Image

    fast = settings.dct_method != "INTEGER_ACCURATE"
    if settings.ratio > 1 or not (fast or settings.fancy_upscaling):
        raise UnsupportedError(f"a JPEG with the sampling {sampling} is not decoded with these options")
    mode = "CMYK" if header.layers == 4 else "YCbCr"  # As the file's mode too, so that nothing is converted.
    stored = np.asarray(Image.frombytes(mode, header.size, data, "jpeg", mode, mode, 1, fast))
    most_across, most_down = map(max, zip(*sampling))
    start = columns.start - columns.start % (_BLOCK * most_across)
    planes = []
    for plane, (across, down) in zip(np.moveaxis(stored[:, start : columns.stop], 2, 0), sampling):
        too_narrow = most_across == 2 * across and (header.width <= 4 or plane.shape[1] <= 2)
        if fast and settings.fancy_upscaling and not too_narrow:
            plane = _smoothed(plane, most_across // across, most_down // down)
        planes.append(plane[:, columns.start - start :])
    return _mixed(planes, _is_luma_and_chroma(header), grey)


def _smoothed(plane: Array, across: int, down: int) -> Array:
    """libjpeg's triangle filter, for a plane whose samples were only repeated."""
    samples = plane[::down, ::across].astype(uint16)
    if (across, down) not in _ROUNDING:
        return plane
    shift = 0
    for axis in [0] * (down == 2) + [1] * (across == 2):
        places = np.arange(plane.shape[axis])
        farther = samples.take(places // 2 + places % 2 * 2 - 1, axis, mode="clip")
        samples, shift = 3 * samples.take(places // 2, axis) + farther, shift + 2
    rounding = np.resize(np.array(_ROUNDING[across, down], uint16), len(places))
    return (samples + (rounding if axis else rounding[:, None])) >> shift


def _is_luma_and_chroma(header: Any) -> bool:
    if header.layers == 3 and "jfif" in header.info:
        return True
    if "adobe_transform" in header.info:
        return header.info["adobe_transform"] != 0
    return header.layers == 3 and bytes(layer[0] for layer in header.layer) != b"RGB"


def _mixed(planes: list[Array], luma_and_chroma: bool, grey: bool) -> Array:
    """libjpeg's conversions, in its 16-bit fixed point."""
    first, second, third = (plane.astype(int32) for plane in planes[:3])
    half = 1 << 15
    if grey:
        planes = [first if luma_and_chroma else (19595 * first + 38470 * second + 7471 * third + half) >> 16]
    elif luma_and_chroma:
        blue, red = second - 128, third - 128
        changes = 91881 * red, -22554 * blue - 46802 * red, 116130 * blue
        colours = [np.clip(first + ((change + half) >> 16), 0, 255) for change in changes]
        planes = colours if len(planes) == 3 else [*(255 - colour for colour in colours), planes[3]]
    return np.stack(planes, -1, dtype=uint8, casting="unsafe")


def encode(image: Array, density: tuple[int, int, int] = (1, 300, 300), **options: Any) -> bytes:
    """`density` is JFIF's unit and its two counts. `options` are Pillow's."""
    from PIL import Image

    if image.ndim != 3 or image.shape[2] not in (1, 3) or not image.size:
        raise Error(f"a JPEG is [height, width, 1 or 3] and not empty, but the shape is {list(image.shape)}")
    if not 0 <= options["quality"] <= 100:
        raise Error(f"the quality must be in [0, 100], not {options['quality']}")
    file = io.BytesIO()
    if image.shape[2] == 1:
        image, options = image[..., 0], options | {"subsampling": -1}
    Image.fromarray(image).save(file, "JPEG", **options)
    file.seek(_DENSITY_OFFSET)  # Pillow writes only inches.
    file.write(struct.pack(">BHH", *density))
    return file.getvalue()
