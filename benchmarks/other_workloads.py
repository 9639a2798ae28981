"""Further architectures, to see whether speed carries over: `python other_workloads.py FOLDER [NAME...]`."""

import numpy as np
import workloads
from workloads import (
    columns,
    export_keras,
    export_v1,
    floats,
    ids,
    keras,
    layers,
    rng,
    sequences,
    tf,
    tower,
    v1,
    workload,
)

FIRST_TEN = set(workloads.WORKLOADS)


@workload(1, 256)
def dcn_keras(path):
    """A cross network behind Keras's preprocessing layers."""
    words = [f"{v * 2654435761 % 2**32:08x}" for v in range(1, 2000)]
    inputs, parts = {}, []
    for at in range(20):
        x = inputs[f"c{at}"] = keras.Input((1,), dtype=tf.string, name=f"c{at}")
        encoded = layers.StringLookup(vocabulary=words[at:])(x) if at % 2 else layers.Hashing(2000)(x)
        parts.append(layers.Flatten()(layers.Embedding(2001, 12)(encoded)))
    for at in range(8):
        x = inputs[f"n{at}"] = keras.Input((1,), name=f"n{at}")
        bucket = layers.Discretization([-1.0, -0.3, at / 8, 1.5])(x)
        parts += [
            layers.Normalization(mean=at / 4, variance=2.0)(x),
            layers.CategoryEncoding(5, "one_hot")(bucket),
        ]
    first = crossed = layers.Concatenate()(parts)
    for _ in range(2):
        crossed = first * layers.Dense(first.shape[1])(layers.Dense(32)(crossed)) + crossed
    deep = layers.Dense(64, "relu")(layers.Dense(128, "relu")(first))
    export_keras(
        path, inputs, layers.Dense(1, "sigmoid", name="probs")(layers.Concatenate()([crossed, deep]))
    )
    return lambda n: {name: (ids(n) if name[0] == "c" else floats(n))[:, None] for name in inputs}


@workload(1, 128)
def mmoe_tags(path):
    """Experts and gates over multi-valued, weighted and partitioned columns."""
    names = [f"c{at}" for at in range(12)] + [f"t{at}" for at in range(6)]

    def build():
        inputs = {name: v1.placeholder(tf.string, [None], name) for name in names}
        features = {name: v1.string_split(x, "|") if name[0] == "t" else x for name, x in inputs.items()}
        hashed = [columns.categorical_column_with_hash_bucket(name, 10_000) for name in names]
        for column in hashed[-2:]:
            tags = features[column.key]
            features[f"{column.key}_w"] = tags.with_values(1 / tf.cast(tags.indices[:, 1] + 1, tf.float32))
        hashed[-2:] = [columns.weighted_categorical_column(each, f"{each.key}_w") for each in hashed[-2:]]
        with v1.variable_scope("input", partitioner=v1.fixed_size_partitioner(2)):
            x = columns.input_layer(
                features, [columns.embedding_column(each, 16, "sqrtn") for each in hashed]
            )
        experts = tf.stack([tower(x, [64, 32]) for _ in range(4)], 1)
        mixed = [
            tf.reduce_sum(tf.nn.softmax(v1.layers.dense(x, 4))[..., None] * experts, 1) for _ in range(2)
        ]
        return inputs, {
            f"task{at}": tf.sigmoid(v1.layers.dense(tower(each, [16]), 1)) for at, each in enumerate(mixed)
        }

    export_v1(path, build)
    return lambda n: {name: sequences(n, 8, b"|") if name[0] == "t" else ids(n) for name in names}


@workload(1, 32)
def bilstm_masked(path):
    tokens = keras.Input((None,), dtype=tf.int32, name="tokens")
    x = layers.Bidirectional(layers.LSTM(64, return_sequences=True))(
        layers.Embedding(5000, 48, mask_zero=True)(tokens)
    )
    export_keras(
        path, tokens, layers.Dense(9, "softmax", name="tags")(layers.GRU(48, return_sequences=True)(x))
    )
    return lambda n: {
        "tokens": rng.integers(1, 5000, (n, 60), np.int32) * (np.arange(60) < rng.integers(20, 61, (n, 1)))
    }


@workload(1, 32)
def attention_rnn(path):
    """A loop that is no LSTM or GRU."""

    def build():
        series = v1.placeholder(tf.float32, [None, None, 32])
        keys, mixing = v1.layers.dense(series, 48), v1.get_variable("mixing", [48 + 32 + 32, 48])

        def step(state, x):
            context = tf.matmul(tf.nn.softmax(tf.einsum("btd,bd->bt", keys, state))[:, None], series)[:, 0]
            return tf.tanh(tf.concat([state, x, context], 1) @ mixing)

        return {"series": series}, {
            "states": tf.scan(step, tf.transpose(series, [1, 0, 2]), tf.zeros_like(keys[:, 0]))
        }

    export_v1(path, build)
    return lambda n: {"series": floats(n, 40, 32)}


@workload(1, 64)
def text_cnn(path):
    text = keras.Input((), dtype=tf.string, name="text")
    x = layers.TextVectorization(vocabulary=[f"w{i}" for i in range(5000)], output_sequence_length=40)(text)
    x = layers.Embedding(5002, 48, "random_normal")(x)
    pooled = [
        layers.GlobalMaxPooling1D()(layers.Conv1D(32, width, activation="relu")(x)) for width in (2, 3, 4)
    ]
    export_keras(path, text, layers.Dense(4, name="logits")(layers.Concatenate()(pooled)))
    return lambda n: {
        "text": np.array([b" ".join(b"W%d!" % w for w in rng.zipf(1.3, 30)) for _ in range(n)], object)
    }


@workload(1, 8)
def causal_transformer(path):
    tokens = keras.Input((None,), dtype=tf.int32, name="tokens")
    x = layers.Embedding(8000, 128)(tokens)
    for _ in range(3):
        y = layers.LayerNormalization(epsilon=1e-6)(x)
        x = x + layers.MultiHeadAttention(4, 32)(y, y, use_causal_mask=True)
        y = layers.Dense(512)(layers.LayerNormalization(epsilon=1e-6)(x))
        x = x + layers.Dense(128)(tf.nn.gelu(y, approximate=True))
    export_keras(path, tokens, layers.Dense(64, name="logits")(x))
    return lambda n: {"tokens": rng.integers(8000, size=(n, 64), dtype=np.int32)}


@workload(1)
def efficientnet_b0(path):
    return workloads.image_model(path, keras.applications.EfficientNetB0)


@workload(1)
def mobilenet_v3(path):
    return workloads.image_model(path, keras.applications.MobileNetV3Small)


@workload(1)
def densenet121(path):
    return workloads.image_model(path, keras.applications.DenseNet121)


if __name__ == "__main__":
    workloads.main([name for name in workloads.WORKLOADS if name not in FIRST_TEN])
