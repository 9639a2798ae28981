"""Small models, exported by TensorFlow once for all tests. Their answers are plain arithmetic."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

import numpy as np

ECHOED = [
    *("float32", "float64", "float16", "bfloat16", "complex64", "complex128", "bool", "string"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("qint8", "quint8", "qint16", "quint16", "qint32"),
]
TABLE_ROWS, TABLE_WIDTH = 500_000, 64


@functools.cache
def _folder():
    folder = tempfile.mkdtemp(prefix="unflow-test-models-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def exported(build):
    """Makes `build(tf, ...)`, which returns signatures, a function that returns a SavedModel's path."""

    @functools.cache
    def export(*arguments):
        import tensorflow.compat.v1 as tf

        path = _folder() / "-".join(map(str, [build.__module__, build.__name__, *arguments]))
        with tf.Graph().as_default(), tf.Session() as session:
            signatures = {
                name: tf.saved_model.build_signature_def(
                    {key: tf.saved_model.build_tensor_info(value) for key, value in inputs.items()},
                    {key: tf.saved_model.build_tensor_info(value) for key, value in outputs.items()},
                    f"tensorflow/serving/{name if name in ('classify', 'regress') else 'predict'}",
                )
                for name, (inputs, outputs) in build(tf, *arguments).items()
            }
            session.run(tf.global_variables_initializer())
            builder = tf.saved_model.Builder(str(path))
            builder.add_meta_graph_and_variables(session, ["serve"], signatures)
            builder.save()
        return path

    return export


@exported
def plus(tf, offset):
    """y = x / 2 + offset."""
    x = tf.placeholder(tf.float32, [None])
    return {"serving_default": ({"x": x}, {"y": x / 2 + tf.Variable(float(offset))})}


@exported
def renamed(tf):
    """Takes what `plus` takes."""
    x = tf.placeholder(tf.float32, [None])
    return {"serving_default": ({"x": x}, {"minus_x": -x})}


@functools.cache
def vocabulary():
    """The line of each word in assets/words.txt, or -1."""
    import tensorflow as tf

    words, module = _folder() / "words.txt", tf.Module()
    words.write_text("a\nb\nc\n")
    index = tf.lookup.TextFileIndex
    lines = tf.lookup.TextFileInitializer(
        str(words), tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER
    )
    module.table = tf.lookup.StaticHashTable(lines, -1)
    find = tf.function(
        lambda word: module.table.lookup(word), input_signature=[tf.TensorSpec([None], tf.string)]
    )
    tf.saved_model.save(module, str(_folder() / "vocabulary"), find)
    return _folder() / "vocabulary"


def _collatz(tf):
    """The turns that Collatz's rule takes from the least id to 1. From 0 it never gets there."""
    ids = tf.placeholder(tf.int32, [None])
    _, turns = tf.while_loop(
        lambda n, _: tf.not_equal(n, 1),
        lambda n, turns: (tf.where(tf.equal(n % 2, 0), n // 2, 3 * n + 1), turns + 1),
        (tf.reduce_min(ids), 0),
    )
    return {"ids": ids}, {"turns": tf.fill(tf.shape(ids), turns)}


@exported
def toolbox(tf):
    x, two = tf.placeholder(tf.float32, [None]), tf.Variable(2.0)
    text, matrix = tf.placeholder(tf.string, [None]), tf.placeholder(tf.float32, [None, 2])
    examples = tf.placeholder(tf.string, [None])
    feature = tf.io.parse_example(examples, {"x": tf.io.FixedLenFeature([1], tf.float32)})["x"]
    labels = tf.tile([["low", "high"]], [tf.shape(examples)[0], 1])
    ids = tf.placeholder(tf.int32, [None])
    rows_in_run = tf.fill(tf.shape(ids), tf.size(ids))
    step, lines = tf.placeholder_with_default(1.0, []), tf.placeholder(tf.string, [None])
    return {
        "serving_default": ({"x": x}, {"y": x / 2 + two}),
        "pair": ({"x": x, "text": text}, {"y": x * two, "text": text, "text_bytes": text}),
        "product": ({"matrix": matrix}, {"y": tf.matmul(matrix, [[1.0], [10.0]])}),
        "total": ({"x": x}, {"sum": tf.reduce_sum(x)}),
        "scale": ({"x": x, "step": step}, {"y": x * step}),
        "look_up": ({"ids": ids}, {"y": tf.gather([10.0, 11.0, 12.0], ids), "rows_in_run": rows_in_run}),
        "by_rows": ({"ids": ids}, {"y": tf.gather([10.0, 11.0, 12.0], ids)}),
        "fields": ({"lines": lines}, {"y": tf.reshape(tf.string_split(lines, ",").values, [-1, 2])}),
        "width": ({"lines": lines}, {"y": tf.sparse.to_dense(tf.string_split(lines, ","), "-")}),
        "collatz": _collatz(tf),
        "ones": ({"ids": ids}, {"y": tf.cumsum(tf.ones(ids))}),
        "regress": ({"inputs": examples}, {"outputs": feature / 2 + two}),
        "classify": ({"inputs": examples}, {"classes": labels, "scores": tf.concat([-feature, feature], 1)}),
    }


@exported
def many_strings(tf):
    """Enough of them in a row to be passed packed."""
    words, title = tf.placeholder(tf.string, [None, None]), tf.placeholder(tf.string, [None])
    ids = tf.placeholder(tf.int32, [None])
    number = tf.strings.to_number(title) + tf.gather([10.0, 20.0], ids)
    outputs = {"joined": tf.strings.reduce_join(words, 1, separator="|"), "number": number}
    return {"serving_default": ({"words": words, "title": title, "ids": ids}, outputs)}


@exported
def echo(tf):
    values = {name: tf.placeholder(tf.as_dtype(name)) for name in ECHOED}
    return {name: ({"x": x}, {"y": tf.identity(x)}) for name, x in values.items()}


@exported
def counter(tf):
    delta = tf.placeholder(tf.float32, [])
    count = tf.Variable(0.0, use_resource=False)
    added = tf.identity(tf.assign_add(count, delta, use_locking=True))
    return {"serving_default": ({"delta": delta}, {"count": added}), "collatz": _collatz(tf)}


@exported
def table(tf):
    """128 MB of embeddings: row i is all i."""
    rows = tf.Variable(tf.tile(tf.range(float(TABLE_ROWS))[:, None], [1, TABLE_WIDTH]))
    ids = tf.placeholder(tf.int32, [None])
    return {"serving_default": ({"ids": ids}, {"y": tf.reduce_mean(tf.gather(rows, ids), 1)})}


@exported
def dense(tf):
    """A product with 128 MB of weights, which adds up x."""
    x = tf.placeholder(tf.float32, [None, 4096])
    y = tf.matmul(x, tf.Variable(tf.ones([4096, 8192])))
    return {"serving_default": ({"x": x}, {"y": tf.reduce_max(y, 1)})}


@exported
def convolution(tf):
    """Few weights, and 150 million multiplications for a row."""
    x = tf.placeholder(tf.float32, [None, 128, 128, 32])
    return {"serving_default": ({"x": x}, {"y": tf.nn.conv2d(x, tf.ones([3, 3, 32, 32]), 1, "SAME")})}


@exported
def python_inside(tf):
    x = tf.placeholder(tf.float32, [None])
    return {"serving_default": ({"x": x}, {"y": tf.py_func(np.negative, [x], tf.float32, stateful=False)})}


@functools.cache
def frozen():
    import tensorflow.compat.v1 as tf

    with tf.Graph().as_default() as graph:
        tf.add(
            tf.multiply(tf.placeholder(tf.float32, [None], "x"), tf.constant(3.0), "tripled"),
            tf.constant(1.0),
            "y",
        )
    path = _folder() / "frozen.pb"
    path.write_bytes(graph.as_graph_def().SerializeToString())
    return path


@functools.cache
def example_answer():
    """TensorFlow's scores for the example's request."""
    import tensorflow.compat.v1 as tf

    from unflow import example

    with tf.Graph().as_default(), tf.Session() as session:
        signature = tf.saved_model.load(session, ["serve"], example.PATH).signature_def["serving_default"]
        feeds = {signature.inputs[name].name: values for name, values in example.REQUEST.items()}
        return session.run(signature.outputs["score"].name, feeds)


def install(model, path):
    """Put a copy in place at once, as a careful deployment does."""
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copytree(model, path.with_name(f"new-{path.name}")).rename(path)
    return path


def config(**models):
    """Each is a base path, or that and more of its config."""
    entries = [(name, *(each if isinstance(each, tuple) else (each, ""))) for name, each in models.items()]
    lines = [
        f'config {{ name: "{name}" base_path: "{path}" model_platform: "tensorflow" {more} }}'
        for name, path, more in entries
    ]
    return "model_config_list {\n" + "\n".join(lines) + "\n}\n"


def logging_config(prefix, rate=1):
    collector = f'log_collector_config {{ filename_prefix: "{prefix}" }}'
    return f"logging_config {{ {collector} sampling_config {{ sampling_rate: {rate} }} }}"
