"""Holds the XLA back end against TensorFlow, on XLA's CPU client."""

import tempfile
from pathlib import Path

import pytest
from oracle import _answers, assert_same, tf

import unflow
from unflow.compiler.backends.interface import Region
from unflow.compiler.backends.xla.executable import DeviceExecutable
from unflow.compiler.plan import Options
from unflow.formats import open_model
from unflow.ir.values import steps_of


class OnDevice:
    """A graph with a float32 placeholder for each shape, or one for each pair of a dtype and a shape."""

    def __init__(self, build, *specs, **options):
        with tf.Graph().as_default() as self.graph:
            typed = [spec if isinstance(spec, tuple) else (tf.float32, spec) for spec in specs]
            self.feeds = [tf.compat.v1.placeholder(*spec) for spec in typed]
            self.fetches = tf.nest.flatten(build(*self.feeds))
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "graph.pb")).write_bytes(self.graph.as_graph_def().SerializeToString())
            options = {"device": "xla:cpu", "strict": True, "machine_code": False} | options
            self.model = unflow.Model(open_model(path), Options(**options))
        self.shared = self.model.loaded.evaluator.shared

    def run(self, *inputs):
        feeds = {feed.name: x for feed, x in zip(self.feeds, inputs, strict=True)}
        return self.model.run([x.name for x in self.fetches], feeds)

    def expected(self, *inputs, fails=False):
        return _answers(self.graph, [], self.fetches, dict(zip(self.feeds, inputs)), fails)

    def check(self, *inputs, passed_on=None):
        """The answers are TensorFlow's. The device gives them, unless the call is `passed_on`."""
        self.model.fallbacks.counts.clear()
        for got, want in zip(self.run(*inputs), self.expected(*inputs), strict=True):
            assert_same(got, want)
            assert got.flags.writeable
        assert set(self.model.fallbacks.counts) == ({("xla", passed_on)} if passed_on else set())
        assert self.executables

    def check_fails(self, *inputs, match):
        self.expected(*inputs, fails=True)
        with pytest.raises(unflow.Error, match=match):
            self.run(*inputs)

    @property
    def plan(self):
        return self.model.loaded.variants()[-1].plan

    @property
    def on_device(self):
        """The names of the primitives in XLA's regions."""
        regions = [step for steps in self.plan.steps.values() for step in steps if isinstance(step, Region)]
        own = [region for region in regions if region.backends[0].name == "xla"]
        return {apply.primitive.name for region in own for apply in steps_of(region.applies)}

    @property
    def executables(self):
        sites = self.plan._source._namespace.values()
        return [x for x in sites if isinstance(x, DeviceExecutable)]

    @property
    def buckets(self):
        """The padded sizes of each program that has been compiled."""
        return sorted(shapes.buckets for each in self.executables for shapes in each.programs)
