"""Export the model that serving_features.py and soak.py call: python serving_models.py FOLDER OFFSET...

Each offset gives a folder of that name. The answers are plain arithmetic, so that the server's share of
the time shows, and so that a caller can check them.
"""

import subprocess
import sys
from pathlib import Path

ECHOED = ("float32", "float64", "float16", "int64", "uint8", "bool", "string")
FEATURES = 12
"""Of each kind: floats `f0`..., integers `i0`... and strings `s0`..."""
TABLE_ROWS, TABLE_WIDTH = 100_000, 32


def export(folder, *offsets):
    """In a process of its own, since TensorFlow is large."""
    subprocess.run([sys.executable, __file__, folder, *map(str, offsets)], check=True, capture_output=True)


def _signatures(tf, offset):
    kinds = {"f": tf.float32, "i": tf.int64, "s": tf.string}
    dtypes = {f"{kind}{number}": dtype for kind, dtype in kinds.items() for number in range(FEATURES)}
    table = tf.Variable(tf.tile(tf.range(float(TABLE_ROWS))[:, None], [1, TABLE_WIDTH]) + offset)

    def score(columns):
        """The offset, plus the floats, the integers and the lengths of the strings."""
        numbers = [tf.strings.length(x) if x.dtype == tf.string else x for x in columns.values()]
        return tf.add_n([tf.cast(x, tf.float32) for x in numbers]) + offset

    def classes(count):
        labels = tf.tile([[f"class {number}" for number in range(count)]], [tf.size(examples), 1])
        return {"classes": labels, "scores": of_examples[:, None] * tf.range(1.0, count + 1)}

    columns = {name: tf.placeholder(dtype, [None]) for name, dtype in dtypes.items()}
    examples, ids = tf.placeholder(tf.string, [None]), tf.placeholder(tf.int64, [None])
    wanted = {name: tf.io.FixedLenFeature([], dtype) for name, dtype in dtypes.items()}
    of_examples, of_columns = score(tf.io.parse_example(examples, wanted)), score(columns)
    echoed = {name: tf.placeholder(name) for name in ECHOED}
    return {
        "serving_default": (columns, {"score": of_columns}),
        "several": ({"ids": ids}, {"id": tf.identity(ids), "row": tf.gather(table, ids) / 7}),
        "embed": ({"ids": ids}, {"row": tf.gather(table, ids)}),
        "base64": ({"x": echoed["string"]}, {"y_bytes": tf.identity(echoed["string"])}),
        "regress": ({"inputs": examples}, {"outputs": of_examples}),
        "classify": ({"inputs": examples}, classes(3)),
        "classify_many": ({"inputs": examples}, classes(500)),
        **{name: ({"x": x}, {"y": tf.identity(x)}) for name, x in echoed.items()},
    }


def _save(path, offset):
    import tensorflow.compat.v1 as tf

    with tf.Graph().as_default(), tf.Session() as session:
        signatures = {
            name: tf.saved_model.predict_signature_def(inputs, outputs)
            for name, (inputs, outputs) in _signatures(tf, offset).items()
        }
        session.run(tf.global_variables_initializer())
        builder = tf.saved_model.Builder(str(path))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()


def columns(rng, rows):
    """Inputs for the default signature."""
    made = {}
    for number in range(FEATURES):
        made[f"f{number}"] = rng.random(rows, "float32")
        made[f"i{number}"] = rng.integers(0, 1000, rows)
        made[f"s{number}"] = words(rng, rows)
    return made


def words(rng, count):
    return (rng.integers(1 << 40, size=count) >> rng.integers(36, size=count)).astype("S").astype(object)


if __name__ == "__main__":
    for each in sys.argv[2:]:
        _save(Path(sys.argv[1], each), float(each))
