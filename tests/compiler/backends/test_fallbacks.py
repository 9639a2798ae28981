"""A back end that gives no answer is counted, and in tests it fails them, though NumPy answers rightly."""

import dataclasses

import numpy as np
import pytest
from oracle import assert_same, check, floats, load_graph, tf

import unflow
from unflow import prims as p
from unflow.compiler import plan
from unflow.compiler.backends.fallbacks import CompilerFault
from unflow.compiler.backends.interface import Backend
from unflow.compiler.backends.llvm.rules import RULES as MACHINE_RULES
from unflow.compiler.backends.onnx.rules import RULES as ONNX_RULES

X, W = floats(3, 4), floats(4, 2)


def layer(x):
    return tf.tanh(x @ W, name="y")


def graph_of(build):
    with tf.Graph().as_default() as graph:
        build(tf.compat.v1.placeholder(tf.float32, [None, 4], "x"))
    return graph


def failing_check(g, x):
    g.fail_unless(g.Less(x, x))
    return g.Tanh(x)


def failing_requirement(m, x):
    m.require(x.shape[0] < 0)
    return x


BROKEN = {
    "a wrong ONNX op": (ONNX_RULES, "lowered", lambda g, x: g.Sin(x), "Not equal"),
    "an ONNX check that fails": (ONNX_RULES, "lowered", failing_check, "onnx_runtime.*unexplained"),
    "an invalid ONNX graph": (
        ONNX_RULES,
        "lowered",
        lambda g, x: g.NoSuchOp(x),
        "onnx_runtime.*not_compiled",
    ),
    "wrong machine code": (MACHINE_RULES, "machine", lambda m, x: x, "Not equal"),
    "machine code that gives up": (
        MACHINE_RULES,
        "machine",
        failing_requirement,
        "machine_code.*unexplained",
    ),
    "a machine rule that raises": (
        MACHINE_RULES,
        "machine",
        lambda m, x: x.typo,
        "machine_code.*not_compiled",
    ),
}


def break_tanh(monkeypatch, table, write):
    monkeypatch.setitem(table, p.tanh, dataclasses.replace(table[p.tanh], write=write))


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_rule_fails_the_tests(fault, monkeypatch):
    table, mode, write, message = BROKEN[fault]
    break_tanh(monkeypatch, table, write)
    with pytest.raises(AssertionError, match=message):
        check(layer, X, modes=[mode])


def test_a_type_rule_that_raises_fails_the_tests(monkeypatch):
    monkeypatch.setattr(p.tanh, "infer", lambda x: [][0])
    with pytest.raises(CompilerFault, match="node 'y', which raised IndexError"):
        check(layer, X, modes=["staged"])


@pytest.mark.parametrize(
    ("write", "reason", "count"),
    [(failing_check, "unexplained", 2), (lambda g, x: g.NoSuchOp(x), "not_compiled", 1)],
)
def test_a_user_gets_the_answer_and_the_fallback_is_counted(write, reason, count, monkeypatch):
    monkeypatch.setenv("UNFLOW_DISABLE", "tiled_code")
    break_tanh(monkeypatch, ONNX_RULES, write)
    model = load_graph(graph_of(layer), "default")
    for _ in range(2):
        assert_same(*model.run("y", {"x": X}), layer(X).numpy())
    assert model.fallbacks.counts == {("onnx_runtime", reason): count}


def test_an_error_and_a_call_that_a_back_end_passes_on_are_no_fallbacks():
    model = load_graph(graph_of(layer), "machine")
    model.run("y", {"x": floats(2_000_000, 4)})
    with pytest.raises(unflow.Error):
        model.run("y", {"x": floats(3, 5)})
    assert not model.fallbacks.counts


def test_a_profile_shows_fallbacks(tmp_path, monkeypatch):
    monkeypatch.setenv("UNFLOW_DISABLE", "tiled_code,machine_code")
    break_tanh(monkeypatch, ONNX_RULES, failing_check)
    (tmp_path / "graph.pb").write_bytes(graph_of(layer).as_graph_def().SerializeToString())
    report = unflow.profile(tmp_path / "graph.pb", {"x": X}, runs=3)
    assert report.fallbacks == {"onnx_runtime, unexplained": 1}
    assert "Fallback to NumPy, 1 a call: onnx_runtime, unexplained" in str(report)


class OnlyTanh(Backend):
    name = "only_tanh"

    def supports(self, apply):
        return apply.primitive is p.tanh

    def compile(self, region, context):
        return lambda x: [np.tanh(x)] if len(x) < 5 else NotImplemented


def test_a_back_end_needs_only_to_say_what_it_supports_and_to_compile_it(tmp_path, monkeypatch):
    monkeypatch.setenv("UNFLOW_DISABLE", "tiled_code,machine_code")
    usual = plan.backends_for
    monkeypatch.setattr(plan, "backends_for", lambda options: [OnlyTanh(), *usual(options)])
    model = load_graph(graph_of(layer))
    for x in (X, floats(5, 4)):
        assert_same(*model.run("y", {"x": x}), layer(x).numpy())
    assert model.fallbacks.counts == {("only_tanh", "beyond_limits"): 1}
    (tmp_path / "graph.pb").write_bytes(graph_of(layer).as_graph_def().SerializeToString())
    places = {
        node.name: node.places for node in unflow.profile(tmp_path / "graph.pb", {"x": X}, runs=3).nodes
    }
    assert places["y"] == ["only_tanh"]
