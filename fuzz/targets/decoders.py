"""The ops that decode CSV, numbers, text and images. The first byte picks the op."""

import zlib

import tensorflow as tf

from fuzz.comparing import Pair
from fuzz.kernels import interpret_kernels

interpret_kernels()

TEXT = [
    Pair(lambda x: tf.io.decode_csv(x, [[0], [0.5], ["none"], tf.constant([1], tf.int64)], na_value="NA")),
    Pair(lambda x: tf.io.decode_csv(x, [[""], tf.constant([], tf.float64)], ";", False, select_cols=[0, 2])),
    *(
        Pair(lambda x, to=to: tf.strings.to_number(x, to))
        for to in (tf.int32, tf.int64, tf.float32, tf.float64)
    ),
    Pair(tf.io.decode_base64),
    Pair(lambda x: tf.io.decode_compressed(x, "GZIP")),
    Pair(lambda x: tf.strings.unicode_decode_with_offsets(x, "UTF-8")),
    Pair(lambda x: [tf.strings.split(x), tf.strings.split(x, ", "), tf.strings.to_hash_bucket_fast(x, 1000)]),
    Pair(
        lambda x: [
            tf.strings.regex_replace(x, r"(\w+)[^a-z]|$", r"<\1>"),
            tf.strings.regex_full_match(x, "a.*é"),
        ]
    ),
]
IMAGES = [Pair(lambda x, n=n: tf.io.decode_image(x[0], n)) for n in (0, 3)]


def run(data: bytes) -> None:
    pair, content = (TEXT + IMAGES)[sum(data[:1]) % len(TEXT + IMAGES)], data[1:]
    if pair in TEXT:
        pair.check([content])
    else:  # What a decoder makes of a damaged image depends on its library's version.
        pair.ours([_with_png_checksums(content)])


def _with_png_checksums(content: bytes) -> bytes:
    mended, at = bytearray(content), 8
    while content.startswith(b"\x89PNG"):
        end = at + 8 + int.from_bytes(content[at : at + 4])
        if end + 4 > len(content):
            break
        mended[end : end + 4] = zlib.crc32(content[at + 4 : end]).to_bytes(4)
        at = end + 4
    return bytes(mended)
