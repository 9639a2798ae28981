"""Models for the tools' tests, written by TensorFlow."""

import contextlib

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
HOSTILE = "\x1b[2J<script>alert(1)</script>"


def weights(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def two_layers(folder, width=8):
    """TensorFlow 2, with its second layer in a function of its own."""
    module = tf.Module()
    module.first = tf.Variable(weights(4, width), name="first_kernel")
    module.second = tf.Variable(weights(width, 3), name="second_kernel")

    @tf.function
    def head(hidden):
        with tf.name_scope("head"):
            return tf.nn.softmax(tf.split(hidden @ module.second, 1)[0] / width)

    @tf.function(input_signature=[tf.TensorSpec([None, 4], name="x")])
    def serve(x):
        with tf.name_scope("body"):
            hidden = tf.tanh(x @ module.first)
        return {"probs": head(hidden), "hidden": hidden}

    tf.saved_model.save(module, str(folder), {"serving_default": serve})
    return folder


@contextlib.contextmanager
def old_graph():
    """With TensorFlow 1's Switch and Merge."""
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            yield graph
    finally:
        v1.enable_control_flow_v2()


def signature(inputs, outputs):
    return v1.saved_model.predict_signature_def(inputs, outputs)


def save_v1(folder, signatures, tag_sets=(("serve",),), **options):
    """The default graph, with its variables' first values."""
    builder = v1.saved_model.Builder(str(folder))
    with v1.Session() as session:
        session.run(v1.global_variables_initializer())
        builder.add_meta_graph_and_variables(session, tag_sets[0], signatures, **options)
    for tags in tag_sets[1:]:
        builder.add_meta_graph(tags, signatures)
    builder.save()
    return folder


def freeze(path, graph):
    path.write_bytes(graph.as_graph_def().SerializeToString())
    return path
