"""Holds an op that reads strings against TensorFlow's."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

import unflow
from fuzz.packing import SCRATCH
from unflow.dtypes import Array

v1 = tf.compat.v1
_ONE_THREAD = v1.ConfigProto(
    intra_op_parallelism_threads=1,
    inter_op_parallelism_threads=-1,
    graph_options={"rewrite_options": {"disable_meta_optimizer": True}},
)


class Pair:
    """A graph on a vector of strings, in unflow and in TensorFlow."""

    def __init__(self, build: Callable[[Any], Any]) -> None:
        with tf.Graph().as_default() as graph:
            results = build(v1.placeholder(tf.string, [None], "x"))
            self._fetches = [tensor.name for tensor in tf.nest.flatten(results, expand_composites=True)]
        (SCRATCH / "pair.pb").write_bytes(graph.as_graph_def().SerializeToString())
        self._model = unflow.load(SCRATCH / "pair.pb", threads=1)
        self._session = v1.Session(graph=graph, config=_ONE_THREAD)

    def ours(self, strings: list[bytes]) -> list[Array]:
        return self._model.run(self._fetches, {"x": np.array(strings, object)})

    def check(self, strings: list[bytes]) -> None:
        """Where both answer, the answers are equal."""
        ours = self.ours(strings)
        try:
            theirs = self._session.run(self._fetches, {"x:0": np.array(strings, object)})
        except (tf.errors.OpError, UnicodeDecodeError):  # Its message may quote bytes that are not text.
            return
        for got, want in zip(ours, theirs, strict=True):
            np.testing.assert_array_equal(
                got, np.array(want, object) if type(want) is bytes else want, strict=True
            )
