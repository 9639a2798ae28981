"""Arguments that have an obvious meaning, and that TensorFlow's kernels reject all the same."""

import numpy as np
import pytest
from oracle import assert_same, check, floats, tf

import unflow

raw = tf.raw_ops
CASES = {
    "padding as wide as the pool": (
        lambda x: tf.nn.max_pool2d(x, 2, 1, [[0, 0], [2, 0], [0, 0], [0, 0]]),
        floats(1, 3, 3, 1),
    ),
    "unequal depthwise strides": (
        lambda x: tf.nn.depthwise_conv2d(x, floats(2, 2, 2, 2), [1, 1, 2, 1], "SAME"),
        floats(1, 3, 3, 2),
    ),
    "a vector as a scan's axis": (lambda axis: raw.Cumsum(x=floats(2, 3), axis=axis), np.int32([0])),
    "a vector as a split's axis": (lambda axis: tf.split(floats(4), 2, axis), np.int32([0])),
    "a vector as the depth": (lambda depth: tf.one_hot([1], depth), np.int32([3])),
    "rows of empty params": (lambda x: tf.gather_nd(x, [[0], [1]]), floats(2, 0)),
    "a range beyond the axis": (
        lambda x, count: tf.gather(x @ floats(4, 4), tf.range(count), axis=1),
        floats(3, 4),
        np.int32(6),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_what_tensorflow_rejects_is_rejected(name):
    check(*CASES[name], fails=True)


def test_a_pool_over_channels_is_for_images_alone():
    window = [1, 1, 1, 1, 2]
    check(
        lambda x: raw.MaxPool3D(input=x, ksize=window, strides=window, padding="VALID"),
        floats(1, 2, 2, 2, 2),
        fails=True,
    )


@pytest.mark.parametrize(
    "make",
    [tf.ones, lambda dims: tf.broadcast_to(1.0, dims), lambda dims: raw.Empty(shape=dims, dtype=tf.float32)],
)
@pytest.mark.parametrize("use", [lambda x: tf.reshape(x, [-1]), tf.shape])
def test_two_negative_sizes_do_not_cancel(make, use):
    check(lambda dims: use(make(dims)), np.int32([-2, -3]), shapes=[[2]], fails=True)


WITH_GRADIENT_OPS = "Relu Relu6 LeakyRelu Elu Selu Softplus Softsign Tanh Sigmoid Sqrt Rsqrt Reciprocal Inv"


@pytest.mark.parametrize("dtype", [np.int32, np.complex64])
@pytest.mark.parametrize("op", WITH_GRADIENT_OPS.split())
def test_a_gradient_op_takes_the_dtypes_that_tensorflows_does(tmp_path, op, dtype):
    with tf.Graph().as_default() as graph:
        tf.compat.v1.placeholder(dtype, [2], "x")
    message, feeds = graph.as_graph_def(), {"x:0": np.array([1, 2], dtype)}
    message.node.add(name="y", op=f"{op}Grad", input=["x", "x"]).attr["T"].CopyFrom(
        message.node[0].attr["dtype"]
    )
    path = tmp_path / "graph.pb"
    path.write_bytes(message.SerializeToString())
    try:
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            tf.import_graph_def(message, name="")
            want = session.run("y:0", feeds)
    except (ValueError, tf.errors.OpError):
        with pytest.raises(unflow.Error, match="not defined for"):
            unflow.load(path).run("y", feeds)
    else:
        assert_same(unflow.load(path).run("y", feeds)[0], want)
