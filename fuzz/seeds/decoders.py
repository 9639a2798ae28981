import gzip
import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image

_TEXTS = [
    b'12,-1.5e3,"a ""b"", c",NA',
    b'a";b;0.25',
    b"-2147483648",
    b" 9223372036854775807",
    b"1.17549435e-38",
    b"-12345.678e+20",
    b"d29yZA==",
    gzip.compress(b"word" * 20, mtime=0),
    "aé€😀".encode(),
    b" some words, and some more of them, to fill more than sixty-four bytes ",
    "a word, or two: é".encode(),
]


def make(folder: Path) -> Iterator[bytes]:
    yield from (bytes([choice]) + text for choice, text in enumerate(_TEXTS))
    pixels = np.random.default_rng(0).integers(0, 256, (6, 5, 3), np.uint8)
    image, images = Image.fromarray(pixels), [tf.io.encode_png(pixels.astype(np.uint16)).numpy()]
    kinds = [("PNG", "RGBA"), ("PNG", "P"), ("PNG", "1"), ("JPEG", "RGB"), ("JPEG", "L"), ("JPEG", "CMYK")]
    for kind, mode in [*kinds, ("BMP", "RGB"), ("GIF", "P"), ("WEBP", "RGB")]:
        frames = {"save_all": True, "append_images": [image.rotate(90)]} if kind == "GIF" else {}
        image.convert(mode).save(stream := io.BytesIO(), kind, **frames)
        images.append(stream.getvalue())
    yield from (bytes([len(_TEXTS) + number % 2]) + content for number, content in enumerate(images))
