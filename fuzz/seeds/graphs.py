"""Small SavedModels. All share the checkpoint and the asset that the target writes."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf import saved_model_pb2

v1 = tf.compat.v1
tf.get_logger().setLevel("ERROR")


def _dense(x: Any, folder: Path) -> Any:
    weights = v1.Variable(tf.zeros([2, 3]), name="weights", use_resource=v1.control_flow_v2_enabled())
    return tf.nn.softmax(tf.nn.relu(x @ weights + 1))


def _shapes(x: Any, folder: Path) -> Any:
    tiled = tf.tile(tf.pad(x, [[0, 1], [1, 0]]), [2, 1])[1:, ::2]
    filled = tf.fill(tf.shape(tiled), 2.0) + tf.gather(tf.range(5.0), [0, 3])
    return tf.reduce_sum(tf.reshape(tf.concat([tiled, filled], 0), [-1, 2]), 1)


def _image(x: Any, folder: Path) -> Any:
    convolved = tf.nn.conv2d(tf.reshape(x, [1, 2, 2, 1]), tf.ones([2, 2, 1, 2]), 1, "SAME")
    return tf.nn.max_pool2d(v1.image.resize_bilinear(convolved, [4, 4]), 2, 2, "VALID")


def _lookup(x: Any, folder: Path) -> Any:
    (folder / "words.txt").write_text("a\nb\n")
    path = tf.constant(str(folder / "words.txt"))
    table = v1.lookup.StaticHashTable(tf.lookup.TextFileInitializer(path, tf.string, -2, tf.int64, -1), -1)
    return table.lookup(tf.strings.as_string(x)) + tf.strings.to_hash_bucket_fast(tf.strings.as_string(x), 9)


def _embedding(x: Any, folder: Path) -> Any:
    ids = tf.sparse.from_dense(tf.cast(x, tf.int64))
    return tf.nn.embedding_lookup_sparse(tf.reshape(tf.range(10.0), [5, 2]), ids, None), tf.sparse.to_dense(
        ids
    )


def _conditional(x: Any, folder: Path) -> Any:
    return tf.cond(x[0, 0] > 0, lambda: tf.cond(x[1, 1] > 9, lambda: x, lambda: -x), lambda: x * 2)


def _loop(x: Any, folder: Path) -> Any:
    return tf.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y + x), [0, x])


def _scan(x: Any, folder: Path) -> Any:
    return tf.scan(lambda total, row: tf.tanh(total + row), x)


def _call(x: Any, folder: Path) -> Any:
    inner = tf.function(lambda y: tf.split(y, 2), autograph=False)
    return tf.function(lambda y: tf.add_n(inner(y)), autograph=False)(x)


def make(folder: Path) -> Iterator[bytes]:
    v1.disable_control_flow_v2()
    try:
        yield from (_saved(build, folder) for build in (_dense, _conditional, _loop, _scan))
    finally:
        v1.enable_control_flow_v2()
    for build in (_dense, _shapes, _image, _lookup, _embedding, _conditional, _loop, _scan, _call):
        yield _saved(build, folder)
    yield text_format.MessageToBytes(
        saved_model_pb2.SavedModel.FromString(_saved(_call, folder)), as_one_line=True
    )


def _saved(build: Callable[[Any, Path], Any], folder: Path) -> bytes:
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [None, 2], "x")
        outputs = {f"y{at}": y for at, y in enumerate(tf.nest.flatten(build(x, folder)))}
        saver = v1.train.Saver().as_saver_def() if v1.global_variables() else None
        tf.compat.v1.add_to_collection("legacy_init_op", v1.tables_initializer())
        meta_graph = v1.train.export_meta_graph(
            saver_def=saver, collection_list=["legacy_init_op"], strip_default_attrs=True
        )
        meta_graph.ClearField("meta_info_def")
        meta_graph.graph_def.CopyFrom(graph.as_graph_def())
        meta_graph.signature_def["serving_default"].CopyFrom(
            v1.saved_model.predict_signature_def({"x": x}, outputs)
        )
        for asset in v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS):
            meta_graph.asset_file_def.add(filename="words.txt", tensor_info={"name": asset.name})
    return saved_model_pb2.SavedModel(meta_graphs=[meta_graph]).SerializeToString(deterministic=True)
