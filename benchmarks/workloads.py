"""Export the benchmark's models with TensorFlow: ``python workloads.py FOLDER [NAME...]``.

Needs tensorflow-cpu and tf-keras. Each model becomes FOLDER/NAME/1 (a SavedModel with seeded
random weights) and FOLDER/NAME/cases.jsonl.xz: a case for each batch size, with several
different requests and TensorFlow's answers to them.
"""

import os
import shutil
import sys
from pathlib import Path

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import cases
import numpy as np
from reference import Reference

import tensorflow as tf  # isort: skip
import tf_keras as keras  # isort: skip

v1, columns, layers = tf.compat.v1, tf.compat.v1.feature_column, keras.layers
rng = np.random.default_rng(0)
WORKLOADS = {}


def workload(*batches):
    """Register a function that exports a model and returns a maker of requests."""
    return lambda export: WORKLOADS.setdefault(export.__name__, (export, batches))


def export_v1(path, build):
    """Export as an Estimator does: v1 control flow, a Saver and a table initializer."""
    v1.disable_control_flow_v2()
    with tf.Graph().as_default(), v1.Session() as session:
        v1.set_random_seed(0)
        inputs, outputs = build()
        session.run(v1.global_variables_initializer())
        for weights in v1.global_variables("linear_model"):  # these start at zero
            session.run(weights.assign(floats(*weights.shape) / 4))
        v1.saved_model.simple_save(session, path, inputs, outputs, v1.tables_initializer())
    v1.enable_control_flow_v2()


def export_keras(path, inputs, outputs):
    keras.Model(inputs, outputs).save(path, save_format="tf")


def calibrated(model, images):
    """Fit the batch-norm statistics, so that a random network's activations stay near one."""
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
    model(images, training=True)
    return model


def tower(x, sizes):
    for size in sizes:
        x = tf.nn.relu(v1.layers.batch_normalization(v1.layers.dense(x, size)))
    return x


def floats(*shape):
    return rng.standard_normal(shape, dtype=np.float32)


def ids(n, missing=0.05):
    """Skewed categorical values, some of them empty, as in a click log."""
    values = [
        b"" if rng.random() < missing else b"%08x" % (v * 2654435761 % 2**32)
        for v in rng.zipf(1.2, n).tolist()
    ]
    return np.array(values, dtype=object)


def sequences(n, longest, separator):
    return np.array([separator.join(ids(rng.integers(1, longest), 0)) for _ in range(n)], dtype=object)


@workload(1, 256)
def deepfm(path, buckets=50_000):
    """Criteo's shape: 13 numbers and 26 hashed string columns."""
    numbers, strings = [f"I{i}" for i in range(13)], [f"C{i}" for i in range(26)]

    def build():
        inputs = {name: v1.placeholder(tf.float32, [None], name) for name in numbers}
        inputs |= {name: v1.placeholder(tf.string, [None], name) for name in strings}
        hashed = [columns.categorical_column_with_hash_bucket(name, buckets) for name in strings]
        dense = columns.input_layer(inputs, [columns.numeric_column(name) for name in numbers])
        wide = columns.input_layer(inputs, [columns.embedding_column(c, 1, "sum") for c in hashed])
        deep = columns.input_layer(inputs, [columns.embedding_column(c, 16) for c in hashed])
        fields = tf.reshape(deep, [-1, 26, 16])
        pairs = 0.5 * (tf.square(tf.reduce_sum(fields, 1)) - tf.reduce_sum(tf.square(fields), 1))
        hidden = tower(tf.concat([dense, deep], 1), [256, 128, 64])
        logit = v1.layers.dense(tf.concat([tf.reduce_sum(wide, 1, True), pairs, hidden], 1), 1)
        return inputs, {"probs": tf.sigmoid(logit[:, 0])}

    export_v1(path, build)
    return lambda n: {name: floats(n) for name in numbers} | {name: ids(n) for name in strings}


@workload(1, 128)
def wide_deep(path):
    """Serialized tf.Examples in; vocabularies, buckets and crosses."""
    words = [f"w{i}" for i in range(40)]

    def build():
        numeric = [columns.numeric_column(f"n{i}") for i in range(6)]
        buckets = [columns.bucketized_column(c, [-1.5, -1, -0.5, 0, 0.5, 1, 1.5]) for c in numeric]
        listed = [
            columns.categorical_column_with_vocabulary_list(f"v{i}", words, num_oov_buckets=2)
            for i in range(6)
        ]
        tags = [columns.categorical_column_with_hash_bucket(f"t{i}", 10_000) for i in range(3)]
        crosses = [columns.crossed_column([b, v], 5_000) for b, v in zip(buckets[:3], listed)]
        wide = buckets + listed + crosses
        deep = (
            numeric
            + [columns.indicator_column(c) for c in listed]
            + [columns.embedding_column(c, 8) for c in tags]
        )
        examples = v1.placeholder(tf.string, [None], "examples")
        features = tf.io.parse_example(examples, columns.make_parse_example_spec(wide + deep))
        logit = columns.linear_model(features, wide)
        logit += v1.layers.dense(tower(columns.input_layer(features, deep), [100, 75, 50]), 1)
        return {"examples": examples}, {"probs": tf.sigmoid(logit)}

    def example():
        message = tf.train.Example()
        feature = message.features.feature
        for i in range(6):
            feature[f"n{i}"].float_list.value.append(rng.standard_normal())
            feature[f"v{i}"].bytes_list.value.append(b"w%d" % rng.integers(44))
        for i in range(3):
            feature[f"t{i}"].bytes_list.value.extend(ids(rng.integers(6), 0))
        return message.SerializeToString(deterministic=True)

    export_v1(path, build)
    return lambda n: {"examples": np.array([example() for _ in range(n)], dtype=object)}


@workload(1, 128)
def din(path):
    """Attention over a user's history, sent as "a|b|c" strings."""
    plain, kinds = [f"u{i}" for i in range(8)], ["item", "brand"]

    def build():
        names = plain + kinds + [f"{kind}_history" for kind in kinds]
        inputs = {name: v1.placeholder(tf.string, [None], name) for name in names}
        hashed = [columns.categorical_column_with_hash_bucket(name, 20_000) for name in plain]
        parts = [columns.input_layer(inputs, [columns.embedding_column(c, 16) for c in hashed])]
        for kind in kinds:
            table = v1.get_variable(
                kind,
                [100_000, 16],
                initializer=v1.random_normal_initializer(0, 0.25),
                partitioner=v1.fixed_size_partitioner(4),
            )
            history = tf.sparse.to_dense(v1.string_split(inputs[f"{kind}_history"], "|"), "")
            query = tf.nn.embedding_lookup(table, tf.strings.to_hash_bucket_fast(inputs[kind], 100_000))
            keys = tf.nn.embedding_lookup(table, tf.strings.to_hash_bucket_fast(history, 100_000))
            tiled = tf.tile(query[:, None], [1, tf.shape(keys)[1], 1])
            mixed = tf.concat([tiled, keys, tiled - keys, tiled * keys], -1)
            scores = v1.layers.dense(v1.layers.dense(mixed, 32, tf.nn.relu), 1)[..., 0]
            weights = tf.nn.softmax(tf.where(tf.equal(history, ""), -1e9, scores))
            parts += [query, tf.matmul(weights[:, None], keys)[:, 0]]
        return inputs, {"probs": tf.sigmoid(v1.layers.dense(tower(tf.concat(parts, 1), [128, 64]), 1))}

    export_v1(path, build)
    return lambda n: (
        {name: ids(n) for name in plain + kinds}
        | {f"{kind}_history": sequences(n, 50, b"|") for kind in kinds}
    )


@workload(1, 64)
def text_classifier(path):
    """Raw sentences in: lower-casing, a regular expression, splitting and a vocabulary."""
    vocabulary = [f"word{i}" for i in range(20_000)]
    text = keras.Input((), dtype=tf.string, name="text")
    x = layers.TextVectorization(vocabulary=vocabulary, output_sequence_length=64)(text)
    x = layers.Conv1D(64, 3, activation="relu")(layers.Embedding(20_002, 32, "random_normal")(x))
    export_keras(path, text, layers.Dense(8, name="logits")(layers.GlobalMaxPooling1D()(x)))

    def sentence():
        words = rng.zipf(1.3, rng.integers(5, 60)) % 22_000
        return " ".join(f"Word{w}," if w % 7 == 0 else f"word{w}" for w in words).encode()

    return lambda n: {"text": np.array([sentence() for _ in range(n)], dtype=object)}


@workload(1, 256)
def mlp(path):
    x = features = keras.Input((64,), name="features")
    for size in (256, 128, 64):
        x = layers.BatchNormalization()(layers.Dense(size, activation="relu")(x))
    export_keras(path, features, layers.Dense(10, activation="softmax", name="probs")(x))
    return lambda n: {"features": floats(n, 64)}


@workload(1, 32)
def lstm(path):
    """Keras's LSTM: a functional While over TensorLists."""
    series = keras.Input((None, 32), name="series")
    x = layers.LSTM(128)(layers.LSTM(128, return_sequences=True)(series))
    export_keras(path, series, layers.Dense(4, name="forecast")(x))
    return lambda n: {"series": floats(n, 100, 32)}


@workload(1, 32)
def gru_v1(path):
    """dynamic_rnn with lengths: Switch, Merge, Enter and Exit over TensorArrays."""

    def build():
        tokens, lengths = v1.placeholder(tf.int32, [None, None]), v1.placeholder(tf.int32, [None])
        embedded = tf.nn.embedding_lookup(
            v1.get_variable("words", [10_000, 64], initializer=v1.random_normal_initializer()), tokens
        )
        _, state = v1.nn.dynamic_rnn(v1.nn.rnn_cell.GRUCell(128), embedded, lengths, dtype=tf.float32)
        return {"tokens": tokens, "lengths": lengths}, {"logits": v1.layers.dense(state, 5)}

    export_v1(path, build)
    return lambda n: {
        "tokens": rng.integers(10_000, size=(n, 50), dtype=np.int32),
        "lengths": rng.integers(30, 51, n, dtype=np.int32),
    }


@workload(1)
def transformer(path):
    """BERT-mini's shape: 4 layers, 256 wide, 128 tokens."""
    tokens = keras.Input((None,), dtype=tf.int32, name="tokens")
    x = layers.LayerNormalization()(layers.Embedding(30_522, 256)(tokens))
    for _ in range(4):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 64)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(256)(layers.Dense(1024, activation="gelu")(x)))
    export_keras(path, tokens, layers.Dense(16, name="logits")(x[:, 0]))
    return lambda n: {"tokens": rng.integers(30_522, size=(n, 128), dtype=np.int32)}


def image_model(path, application):
    network = application(weights=None, classifier_activation=None)
    shape = [size or 224 for size in network.input_shape[1:]]
    image = keras.Input(shape, name="image")
    export_keras(path, image, calibrated(network, floats(8, *shape))(image))
    return lambda n: {"image": floats(n, *shape)}


@workload(1)
def mobilenet_v2(path):
    return image_model(path, keras.applications.MobileNetV2)


@workload(1)
def resnet50(path):
    return image_model(path, keras.applications.ResNet50)


def record(name, folder):
    export, batches = WORKLOADS[name]
    shutil.rmtree(folder, ignore_errors=True)
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    request = export(str(folder / "1"))
    reference = Reference(str(folder / "1"))

    def call(batch):
        inputs = request(batch)
        tensors = {"inputs": inputs, "outputs": reference.predict(inputs)}
        encoded = {side: {k: cases.encode(v) for k, v in named.items()} for side, named in tensors.items()}
        return {"signature": "serving_default", **encoded}

    common = {"model": "1", "ops": [], "rtol": 1e-3, "atol": 2e-4}
    recorded = [
        {"name": f"{name}/{batch}", **common, "calls": [call(batch) for _ in range(4)]} for batch in batches
    ]
    cases.write(folder / "cases.jsonl.xz", recorded)


def main(names=WORKLOADS):
    for name in sys.argv[2:] or names:
        record(name, Path(sys.argv[1], name))
        print("exported", name, flush=True)


if __name__ == "__main__":
    main()
