"""Feeds and fetches that name no tensor are refused, and never ignored."""

import numpy as np
import pytest
import tensorflow as tf
from oracle import load_graph

import unflow


@pytest.fixture(scope="module")
def graph():
    with tf.Graph().as_default() as graph:
        tf.negative(tf.compat.v1.placeholder_with_default(1.0, [], "x"), "y")
    return graph


@pytest.mark.parametrize(
    ("fetches", "feeds"),
    [
        (["y:0"], {"x:1": 2}),
        (["y:0"], {"x:output:0": 2}),
        (["y:output:0"], {}),
        ([1], {}),
        (None, {}),
        (["y:0"], {1: 2}),
        (["y:0"], [2]),
        (["y:0"], np.ones(2)),
    ],
)
def test_what_a_session_refuses_is_an_input_error(graph, fetches, feeds):
    with tf.compat.v1.Session(graph=graph) as session, pytest.raises((TypeError, ValueError, KeyError)):
        session.run(fetches, feeds)
    with pytest.raises(unflow.InputError):
        load_graph(graph).run(fetches, feeds)


def test_tensors_and_nested_lists_are_not_names(graph):
    model = load_graph(graph)
    with pytest.raises(unflow.InputError, match="must be a str"):
        model.run([graph.get_tensor_by_name("y:0")])
    with pytest.raises(unflow.InputError, match="flat list"):
        model.run([["y:0"]])
