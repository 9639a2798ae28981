import functools
import io
import struct
import zlib

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from oracle import check, load_graph
from PIL import Image

import unflow

raw = tf.raw_ops
sides = st.integers(1, 40)
check_once = functools.partial(check, modes=["rewritten"], shapes=[[]])


def noise(*shape, dtype=np.uint8):
    return np.random.default_rng(sum(shape)).integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def picture(height=11, width=14, mode="RGB"):
    return Image.frombytes(mode, (width, height), noise(height, width, len(mode)).tobytes())


def png_chunk(kind, contents):
    return struct.pack(">I", len(contents)) + kind + contents + struct.pack(">I", zlib.crc32(kind + contents))


def png_file(kind, depth, height=5, width=7, *, before=b"", interlaced=False):
    """Random samples, of which the first pixel of each row is zero."""
    bits = depth * {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}[kind]
    passes = [
        (0, 0, 8, 8),
        (0, 4, 8, 8),
        (4, 0, 8, 4),
        (0, 2, 4, 4),
        (2, 0, 4, 2),
        (0, 1, 2, 2),
        (1, 0, 2, 1),
    ]
    data = b""
    for top, left, down, across in passes if interlaced else [(0, 0, 1, 1)]:
        if columns := len(range(left, width, across)):
            rows = noise(len(range(top, height, down)), 1 + -(-columns * bits // 8))
            rows[:, : 1 + bits // 8] = 0
            data += rows.tobytes()
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, kind, 0, 0, interlaced))
    return (
        b"\x89PNG\r\n\x1a\n"
        + header
        + before
        + png_chunk(b"IDAT", zlib.compress(data))
        + png_chunk(b"IEND", b"")
    )


def with_sampling(data, factors):
    """The same coded blocks, arranged by other sampling factors."""
    data, start = bytearray(data), data.index(b"\xff\xc0") + 11
    data[start : start + 3 * len(factors) : 3] = factors
    return bytes(data)


@given(
    sides,
    sides,
    st.sampled_from(["L", "RGB", "RGB", "CMYK"]),
    st.integers(0, 2),
    st.booleans(),
    st.booleans(),
    st.sampled_from(["", "INTEGER_FAST", "INTEGER_ACCURATE"]),
)
def test_jpeg_pixels_are_tensorflows(height, width, mode, subsampling, progressive, fancy, method):
    data = saved(picture(height, width, mode), "JPEG", subsampling=subsampling, progressive=progressive)
    unusual = mode == "CMYK" and subsampling > 0
    options = {"fancy_upscaling": fancy or (unusual and method == "INTEGER_ACCURATE"), "dct_method": method}

    def build(x):
        return [
            raw.DecodeJpeg(contents=x, channels=channels, ratio=ratio, **options)
            for channels in ((0, 3) if mode == "CMYK" else (0, 1, 3))
            for ratio in ((1,) if unusual else (1, 2, 4, 8))
        ], raw.ExtractJpegShape(contents=x)

    check_once(build, data)


@pytest.mark.parametrize("factors", [b"\x12\x11\x11", b"\x11\x21\x11", b"\x21\x12\x11", b"\x31\x11\x11"])
def test_jpegs_with_unusual_sampling_are_decoded(factors):
    data = with_sampling(saved(picture(24, 37), "JPEG", subsampling=1), factors)
    check_once(lambda x: [raw.DecodeJpeg(contents=x, channels=channels) for channels in (1, 3)], data)


@given(st.integers(0, 2), st.integers(0, 30), st.integers(0, 30), st.integers(1, 17), st.integers(1, 17))
def test_jpeg_crops_are_tensorflows(subsampling, top, left, height, width):
    data = saved(picture(47, 47), "JPEG", subsampling=subsampling)
    window = np.int32([top, left, height, width])
    check(
        lambda x, window: raw.DecodeAndCropJpeg(contents=x, crop_window=window),
        data,
        window,
        shapes=[[], [4]],
    )


@pytest.mark.parametrize("fraction", [0.3, 1.0])
@given(st.integers(1, 1000), st.sampled_from([0, 2]), st.sampled_from([1, 2]))
def test_a_truncated_jpeg_passes_only_if_enough_is_there(fraction, missing, subsampling, ratio):
    data = saved(picture(50, 40), "JPEG", subsampling=subsampling)[:-missing]
    check_once(
        lambda x: raw.DecodeJpeg(contents=x, ratio=ratio, acceptable_fraction=fraction), data, fails=...
    )


@pytest.mark.parametrize(("missing", "intact_rows"), [(2, 50), (300, 24)])
def test_a_truncated_jpeg_is_recovered_on_request(missing, intact_rows):
    data = saved(picture(50, 40), "JPEG", subsampling=0)[:-missing]
    check_once(lambda x: raw.DecodeJpeg(contents=x, try_recover_truncated=True)[:intact_rows], data)


@pytest.mark.parametrize("subsampling", [0, 1, 2])
@pytest.mark.parametrize("size", [(1, 1), (3, 7), (6, 2), (2, 20)])
def test_the_smallest_jpegs_and_crops_are_tensorflows(size, subsampling):
    def build(x):
        windows = [[0, 0, size[0], width] for width in range(1, min(size[1], 6) + 1)]
        crops = [raw.DecodeAndCropJpeg(contents=x, crop_window=window) for window in windows]
        return crops, [raw.DecodeJpeg(contents=x, ratio=ratio) for ratio in (1, 2, 4, 8)]

    check_once(build, saved(picture(*size), "JPEG", subsampling=subsampling))


def jpeg_segment(marker, contents):
    return bytes([0xFF, marker]) + struct.pack(">H", len(contents) + 2) + contents


def jpeg_views(x):
    return (
        [raw.DecodeJpeg(contents=x, ratio=ratio) for ratio in (1, 2)],
        raw.DecodeAndCropJpeg(contents=x, crop_window=[1, 2, 5, 9]),
        raw.ExtractJpegShape(contents=x),
    )


@pytest.mark.parametrize(
    "extra",
    [
        b"stray",
        b"\xff\xff\0\xff\xd0",
        jpeg_segment(0xE0, b"JFIF\0"),
        jpeg_segment(0xE0, b"JFIF\0\2\1" + bytes(7)),
        jpeg_segment(0xE1, b"Exif\0\0" + saved(picture(3, 3), "JPEG")),
        jpeg_segment(0xE2, b"ICC_PROFILE\0"),
        jpeg_segment(0xEE, b"Adobe"),
        jpeg_segment(0xEE, b"Adobe" + bytes(6) + b"\7"),
    ],
    ids=["stray", "fill", "short JFIF", "JFIF 2", "thumbnail", "short ICC", "short Adobe", "odd transform"],
)
@pytest.mark.parametrize("options", [{}, {"keep_rgb": True}])
def test_stray_bytes_and_odd_metadata_in_a_jpeg_are_passed_over(extra, options):
    data = saved(picture(), "JPEG", **options)
    check_once(jpeg_views, data.replace(b"\xff\xdb", extra + b"\xff\xdb", 1))


def test_a_jpeg_with_only_warnings_is_decoded():
    data = saved(picture(30, 30), "JPEG")
    check_once(jpeg_views, data[:-200] + data[-2:])
    check_once(jpeg_views, data[:-2] + b"\1" * 30 + data[-2:])


@pytest.mark.parametrize("progressive", [False, True])
def test_an_error_in_a_jpeg_counts_after_a_warning_too(progressive):
    data = saved(picture(30, 30), "JPEG", progressive=progressive)
    at = data.index(b"\xff\xda") + 20
    check_once(lambda x: raw.DecodeJpeg(contents=x), data[:at] + b"\xff\xd8" + data[at:], fails=True)


def test_a_truncated_jpeg_that_is_filled_up_with_zeros_is_an_error():
    data = saved(picture(30, 30), "JPEG")[:-200] + bytes(2000)
    check_once(lambda x: raw.DecodeJpeg(contents=x), data, fails=True)


def test_a_lossless_jpeg_is_an_error():
    data = saved(picture(), "JPEG").replace(b"\xff\xc0", b"\xff\xc3", 1)
    check_once(lambda x: raw.ExtractJpegShape(contents=x), data, fails=True)


def test_a_jpeg_of_very_many_scans_is_refused():
    data = saved(picture(), "JPEG", progressive=True)
    data = data[:-2] + data[data.rindex(b"\xff\xda") : -2] * 500 + data[-2:]
    with tf.Graph().as_default() as graph:
        image = raw.DecodeJpeg(contents=data)
    with pytest.raises(unflow.Error, match="510 scans is over the limit of 500"):
        load_graph(graph).run([image.name])


def test_an_image_too_wide_for_a_jpeg_is_refused():
    with tf.Graph().as_default() as graph:
        data = raw.EncodeJpeg(image=tf.zeros([1, 65_501, 1], tf.uint8))
    with pytest.raises(unflow.Error, match="sides are at most 65500"):
        load_graph(graph).run([data.name])


def test_bytes_after_a_jpeg_are_ignored():
    check_once(lambda x: raw.DecodeJpeg(contents=x), saved(picture(), "JPEG") + b"\xff\xda movie")


@pytest.mark.parametrize("transparent", [False, True])
@pytest.mark.parametrize(
    ("kind", "depth"),
    [(0, 1), (0, 2), (0, 4), (0, 8), (0, 16), (2, 8), (2, 16), (3, 1), (3, 4), (3, 8),
     (4, 8), (4, 16), (6, 8), (6, 16)],
)  # fmt: skip
def test_png_pixels_are_tensorflows(kind, depth, transparent):
    before = png_chunk(b"PLTE", noise(min(2**depth, 200), 3).tobytes()) if kind == 3 else b""
    if transparent and kind < 4:
        before += png_chunk(b"tRNS", b"\x00\x80" if kind == 3 else bytes(6 if kind else 2))

    def build(x):
        return [
            raw.DecodeImage(contents=x, channels=channels, dtype=dtype, expand_animations=False)
            for channels in (0, 1, 3, 4)
            for dtype in (tf.uint8, tf.uint16, tf.float32)
        ]

    check_once(build, png_file(kind, depth, before=before, interlaced=transparent))


@pytest.mark.parametrize("chunk", [(b"sRGB", b"\0"), (b"gAMA", struct.pack(">I", 60000)), (b"tEXt", b"a\0b")])
def test_a_colour_png_turns_grey_by_its_gamma(chunk):
    for kind in (2, 3, 6):
        data = png_file(
            kind, 8, 40, 40, before=png_chunk(*chunk) + png_chunk(b"PLTE", noise(256, 3).tobytes())
        )
        check_once(lambda x: raw.DecodePng(contents=x, channels=1), data)


@pytest.mark.parametrize(
    "options", [{}, {"transparency": 3, "disposal": 2}, {"optimize": False, "interlace": True}]
)
def test_gif_frames_are_tensorflows(options):
    frames = [picture(20, 17).quantize(16) for _ in range(3)]
    frames[1].paste(3, (2, 3, 9, 8))
    frames[2].paste(5, (4, 1, 6, 12))
    data = saved(frames[0], "GIF", save_all=True, append_images=frames[1:], **options)
    check_once(
        lambda x: [raw.DecodeGif(contents=x), raw.DecodeImage(contents=x, expand_animations=False)], data
    )


@pytest.mark.parametrize(
    ("missing", "extra"),
    [(1, b""), (2, b""), (60, b""), (1, b"\0;"), (1, b"!\xfe\5a"), (1, b",\0\0"), (0, b"")],
)
def test_the_frames_before_damage_to_a_gif_are_kept(missing, extra):
    small, large = (saved(picture(side, side).quantize(16), "GIF", optimize=False) for side in (9, 20))
    data = small[:-1] + large[large.index(b",\0\0\0\0") : len(large) - missing] + extra
    check_once(
        lambda x: [raw.DecodeGif(contents=x), raw.DecodeImage(contents=x, expand_animations=False)], data
    )


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_bmp_pixels_are_tensorflows(mode):
    data = saved(picture(mode=mode), "BMP")
    check_once(lambda x: [raw.DecodeBmp(contents=x, channels=channels) for channels in (0, 3, 4)], data)


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
@pytest.mark.parametrize(
    "options", [{}, {"lossless": True}, {"save_all": True, "append_images": [picture().rotate(9)]}]
)
def test_webp_pixels_are_tensorflows(mode, options):
    data = saved(picture(mode=mode), "WEBP", **options)
    check_once(
        lambda x: [raw.DecodeWebP(contents=x), raw.DecodeImage(contents=x, expand_animations=False)], data
    )


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "BMP", "TIFF"])
def test_each_decoder_takes_the_formats_that_tensorflows_does(kind):
    data = saved(picture(), kind)
    for decode in (raw.DecodeJpeg, raw.DecodePng, raw.DecodeGif, raw.DecodeBmp, raw.DecodeImage):
        check_once(lambda x, decode=decode: decode(contents=x), data, fails=...)
    check_once(lambda x: raw.DecodeImage(contents=x, dtype=tf.uint16), data, fails=kind == "TIFF")


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "BMP", "WEBP"])
def test_a_truncated_image_is_an_error(kind):
    data = saved(picture(30, 30), kind)
    for length in (0, 14, len(data) // 2, len(data) - 2):
        check_once(lambda x: raw.DecodeImage(contents=x), data[:length], fails=True)


def test_a_png_with_too_few_rows_is_an_error():
    short, tall = png_file(2, 8, 4), png_file(2, 8, 5)
    check_once(lambda x: raw.DecodePng(contents=x), tall[:33] + short[33:], fails=True)


@pytest.mark.parametrize("methods", [b"\1\0\0", b"\0\1\0", b"\0\0\2"])
def test_a_png_with_unknown_methods_is_an_error(methods):
    data = png_file(0, 8, 1, 1)
    data = data[:8] + png_chunk(b"IHDR", data[16:26] + methods) + data[33:]
    check_once(lambda x: raw.DecodePng(contents=x), data, fails=True)


@pytest.mark.parametrize("kind", [b"ABCD", b"ab\0d", b"abCd"])
def test_only_optional_png_chunks_may_be_unknown(kind):
    for at in (33, -12):
        data = png_file(0, 8)
        check_once(
            lambda x: raw.DecodePng(contents=x), data[:at] + png_chunk(kind, b"") + data[at:], fails=...
        )


def test_an_image_that_declares_too_many_pixels_is_refused():
    png = png_file(0, 8)
    png = png[:8] + png_chunk(b"IHDR", struct.pack(">IIBBBBB", 60_000, 60_000, 8, 0, 0, 0, 0)) + png[33:]
    jpeg = saved(picture(), "JPEG").replace(
        struct.pack(">BHH", 8, 11, 14), struct.pack(">BHH", 8, 60_000, 60_000)
    )
    gif = saved(picture(), "GIF").replace(b",\0\0\0\0\x0e\0\x0b\0", b",\0\0\0\0\xff\xff\xff\xff")
    with tf.Graph().as_default() as graph:
        image = raw.DecodeImage(contents=tf.compat.v1.placeholder(tf.string, [], "data"))
    for data in (png, jpeg, gif):
        with pytest.raises(unflow.Error, match="over the limit of 268435456 pixels"):
            load_graph(graph).run([image.name], {"data:0": np.array(data, object)})


@given(sides, sides, st.integers(1, 4), st.sampled_from([np.uint8, np.uint16]), st.integers(-1, 9))
def test_encoded_pngs_are_tensorflows_bytes(height, width, channels, dtype, level):
    images = (noise(2, height, width, channels, dtype=dtype) // 64).cumsum(2, dtype)
    check(
        lambda x: [raw.EncodePng(image=x, compression=level), raw.EncodePng(image=x[0])],
        images,
        shapes=[[None] * 4],
    )


@given(sides, sides, st.sampled_from([1, 3]), st.integers(0, 100), st.booleans(), st.booleans())
def test_encoded_jpegs_are_tensorflows_bytes(height, width, channels, quality, progressive, downsample):
    def build(x, q):
        return (
            raw.EncodeJpeg(image=x, quality=quality, progressive=progressive, chroma_downsampling=downsample),
            raw.EncodeJpeg(image=x, optimize_size=True, density_unit="cm", x_density=7, xmp_metadata="<x/>"),
            raw.EncodeJpegVariableQuality(images=x, quality=q),
        )

    check(build, noise(height, width, channels), np.int32(quality), shapes=[[None] * 3, []])
