"""Exports a model that needs each base dependency, with TensorFlow's answers: `record.py FOLDER`."""

import pickle
import sys
from pathlib import Path

import cramjam
import keras
import numpy as np
import tensorflow as tf

folder, rng = Path(sys.argv[1]), np.random.default_rng(0)
module = tf.Module()
module.embedding, module.kernel = (
    tf.Variable(rng.normal(size=shape).astype("f4")) for shape in ([50, 4], [3, 3, 3, 4])
)
module.table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["tea", "go"], [1, 2]), 0)


@tf.function
def rank(words, price):
    pieces = tf.strings.split(tf.strings.regex_replace(words, r"\d+", ""), "|")
    bags = tf.reduce_sum(tf.gather(module.embedding, tf.strings.to_hash_bucket_fast(pieces, 50)), 1)
    score = tf.nn.gelu(tf.reduce_sum(bags, 1) * tf.cast(tf.cast(price, tf.bfloat16), tf.float32))
    return {"score": score, "known": module.table.lookup(words)}


@tf.function
def media(jpeg, png, packed, examples):
    pixels = tf.cast([tf.io.decode_jpeg(jpeg, 3), tf.io.decode_png(png, 3)], tf.float32) / 255
    resized = tf.image.resize(pixels, [9, 9], "bicubic", antialias=True)
    return {
        "features": tf.nn.conv2d(resized, module.kernel, 1, "SAME"),
        "spectrum": tf.abs(tf.signal.rfft(pixels[0, 0, :, 0])),
        "unpacked": tf.io.decode_compressed(packed, "GZIP"),
        "ages": tf.io.parse_example(examples, {"age": tf.io.FixedLenFeature([], tf.int64)})["age"],
    }


image = rng.integers(0, 256, (16, 16, 3), np.uint8)
example = tf.train.Example()
example.features.feature["age"].int64_list.value.append(41)
requests = {
    "serving_default": (rank, {"words": [b"tea", b"go|books12", b"x"], "price": [1.5, -0.3, 2.0]}),
    "media": (
        media,
        {
            "jpeg": tf.io.encode_jpeg(image).numpy(),
            "png": tf.io.encode_png(image).numpy(),
            "packed": bytes(cramjam.gzip.compress(b"hello")),
            "examples": [example.SerializeToString()],
        },
    ),
}
signatures, cases = {}, {}
for name, (function, inputs) in requests.items():
    tensors = {key: tf.constant(value) for key, value in inputs.items()}
    specs = {key: tf.TensorSpec([None] * x.ndim, x.dtype, key) for key, x in tensors.items()}
    signatures[name] = function.get_concrete_function(**specs)
    # As lists, since the two sides' NumPy differ.
    answers = {key: np.array(y.numpy(), object).tolist() for key, y in function(**tensors).items()}
    cases[name] = inputs, answers
tf.saved_model.save(module, str(folder / "model"), signatures)
(folder / "cases.pickle").write_bytes(pickle.dumps(cases))

weighted_sum = keras.Sequential([keras.Input([2], name="x"), keras.layers.Dense(1, use_bias=False, name="y")])
weighted_sum.set_weights([np.float32([[1], [10]])])
for name in ("sum.keras", "sum.h5"):
    weighted_sum.save(folder / name)
