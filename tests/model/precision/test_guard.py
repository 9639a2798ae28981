"""`load(precision=...)`, held to TensorFlow's answers."""

import pickle

import graphs
import numpy as np
import pytest
from narrow_models import (
    awkward,
    delicate,
    error,
    features,
    matcher,
    normal,
    normalised,
    ranked,
    ranker,
    tensorflows,
)

import unflow
from unflow.compiler.backends.llvm.tiled import backend
from unflow.model import pickling
from unflow.model.precision import estimates, guard
from unflow.model.precision.goal import CalibrationSet
from unflow.model.requests.fitting import Fitter
from unflow.model.requests.reading import Request
from unflow.model.self_check import SelfCheck

pytestmark = pytest.mark.skipif(not backend.has_instructions("int8"), reason="no products of int8")
ROUNDING = 1e-5


def load(path, requests, signature=None, precision="int8", **options):
    named = [{"signature_name": signature, "inputs": each} for each in requests] if signature else requests
    return unflow.load(path, precision=precision, calibration=named, threads=1, **options)


def precisions(model):
    return {layer.name.rpartition("/")[2]: layer.precision for layer in model.calibration.layers}


@pytest.fixture(scope="module")
def narrow():
    return load(ranker(), map(ranked, range(2)))


def test_the_default_is_the_models_own_precision():
    model = unflow.load(ranker())
    assert model.calibration is None and "int8" not in model.plan()
    assert error(model.predict(ranked())["scores"], tensorflows(ranker(), ranked())) < ROUNDING


def test_the_reported_error_is_that_of_the_answers(narrow):
    both = {"ids": np.concatenate([ranked(seed)["ids"] for seed in range(2)])}
    [output] = narrow.calibration.outputs
    assert output.error == pytest.approx(
        error(narrow.predict(both)["scores"], tensorflows(ranker(), both)), 0.01
    )
    assert 0.002 < error(narrow.predict(ranked(9))["scores"], tensorflows(ranker(), ranked(9))) < 0.05


def test_the_plan_and_the_report_show_what_is_narrow(narrow):
    assert precisions(narrow) == {"items": "int8", "first": "int8", "second": "int8", "head": "exact"}
    marked = [line.rpartition("# ")[2] for line in narrow.plan().splitlines() if "int8" in line]
    assert marked == ["'items'", "'first'", "'second'"]
    assert narrow.calibration.exact_weight_bytes == pytest.approx(4 * (4096 * 32 + 2 * 128 * 256), 0.01)
    assert 0.9 < narrow.calibration.narrow_share < 1
    assert narrow.calibration.weight_bytes < 0.28 * narrow.calibration.exact_weight_bytes


def test_a_normalisation_is_no_layer():
    model = load(normalised(), [features()])
    assert "layer_norm" in model.plan() and precisions(model) == {"layer": "int8"}
    assert "Multiplications in int8: 100.0%" in str(model.calibration)


def test_a_row_has_one_answer_from_the_first_call_on_and_in_any_batch(narrow):
    fresh, request = pickle.loads(pickle.dumps(narrow)), ranked(3)
    want = narrow.predict(request)["scores"]
    np.testing.assert_array_equal(fresh.predict(request)["scores"], want)
    np.testing.assert_allclose(fresh.predict({"ids": request["ids"][:1]})["scores"], want[:1], 1e-5, 1e-6)
    assert fresh.calibration == narrow.calibration


def test_a_pickle_warns_on_a_processor_that_multiplies_in_another_way(narrow, monkeypatch):
    monkeypatch.setattr(pickling, "instruction_for", lambda precision: "another")
    with pytest.warns(unflow.PrecisionWarning, match="another way"):
        pickle.loads(pickle.dumps(narrow))


def test_what_was_not_measured_is_exact(narrow):
    want = tensorflows(ranker(), ranked(), "embed")
    assert error(narrow.predict(ranked(), "embed")["hidden"], want) < ROUNDING
    assert "int8" not in narrow.plan("embed")


def test_the_self_check_does_not_take_rounding_for_a_fault(narrow):
    call = Fitter(narrow.loaded, None, ()).fitted(Request(ranked()))
    assert SelfCheck(call.entry)(call.values).culprits == [] and not narrow.compilation.options.disabled


@pytest.mark.parametrize("most_work", [estimates._MOST_WORK, 1], ids=["one by one", "in groups"])
def test_only_the_layer_that_costs_too_much_stays_exact(monkeypatch, most_work):
    monkeypatch.setattr(estimates, "_MOST_WORK", most_work)
    monkeypatch.setattr(estimates, "_FEWEST_GROUPS", 2)
    model = load(delicate(), [features()])
    [exact] = [layer for layer in model.calibration.layers if layer.precision == "exact"]
    assert exact.name == "ccc" and "accuracy" in exact.reason and "ccc" in str(model.calibration)
    assert 0.002 < error(model.predict(features(1))["y"], tensorflows(delicate(), features(1))) < 0.1


def test_a_smaller_tolerance_keeps_more_exact_and_the_same_each_time(narrow):
    tolerance = narrow.calibration.outputs[0].error * 0.8
    first, second = (load(ranker(), [ranked()], tolerance=tolerance) for _ in range(2))
    assert first.calibration == second.calibration and precisions(first) != precisions(narrow)
    assert ROUNDING < error(first.predict(ranked())["scores"], tensorflows(ranker(), ranked())) <= tolerance


def test_a_tolerance_that_nothing_meets_fails_the_load():
    with pytest.raises(unflow.Error, match=r"cannot meet the tolerance of 1e-06.*'items'.*'scores' has an"):
        load(ranker(), [ranked()], tolerance=1e-6)


def test_labels_are_guarded_too():
    with pytest.raises(unflow.Error, match="cannot meet"):
        load(awkward(), [features(rows=2000)], "labels", tolerance=0.01)


def test_a_layer_that_gains_no_time_stays_exact(monkeypatch):
    monkeypatch.setattr(backend.TiledCode, "seconds_saved", lambda self, apply, *_: len(apply.node.name) - 5)
    model = load(ranker(), [ranked()])
    assert {x.name: x.reason for x in model.calibration.layers if x.name in ("first", "second")} == {
        "first": "it would gain no time",
        "second": "",
    }


def test_a_branch_that_no_request_takes_stays_exact():
    model = load(awkward(), [{**features(), "flag": True}], "branches")
    for flag, (least, most) in {True: (0.002, 0.1), False: (-1, ROUNDING)}.items():
        request = {**features(), "flag": flag}
        got = model.predict(request, "branches")["y"]
        assert least < error(got, tensorflows(awkward(), request, "branches")) < most


@pytest.mark.parametrize(("signature", "reason"), [("counts", "variables"), ("random", "random")])
def test_a_signature_without_one_answer_is_refused(signature, reason):
    with pytest.raises(unflow.UnsupportedError, match=f"'{signature}' cannot be calibrated.*{reason}"):
        load(awkward(), [features()], signature)


@pytest.mark.parametrize("as_a_server", [False, True])
def test_requests_may_give_shared_inputs_as_one_row(as_a_server):
    request = {"user": features(1, rows=1)["x"], **features()}
    if as_a_server:
        model = load(matcher(), CalibrationSet([request], shared=["user", "absent"]))
    else:
        model = load(matcher(), [request], shared="user")
    want = tensorflows(matcher(), {**request, "user": request["user"].repeat(64, 0)})
    assert error(model.predict(request)["y"], want) == pytest.approx(model.calibration.outputs[0].error, 0.01)
    assert precisions(model)["both"] == "int8" and "user" in model.loaded.shared


def test_a_graph_without_signatures_is_calibrated_by_its_tensors(tmp_path):
    graph, w = graphs.graph_with_x(), normal(128, 128)
    graphs.add(graph.node, "y", "MatMul", "x", graphs.add(graph.node, "w", "Const", value=w))
    (tmp_path / "graph.pb").write_bytes(graph.SerializeToString())
    [got] = load(tmp_path / "graph.pb", [features()]).run(["y"], features(1))
    assert 0.002 < error(got, features(1)["x"] @ w) < 0.05


def test_calibration_changes_no_state():
    requests = [{"signature_name": name, "inputs": features()} for name in ("counts", "trained")]
    model = load(awkward(), requests)
    assert "'counts' cannot be calibrated" in model.calibration.notes[0]
    assert model.predict({"x": np.zeros((1, 128))}, "counts")["y"][0, 0] == 1


def test_weights_that_change_make_a_signature_exact(caplog):
    model = load(awkward(), [features()], "trained")
    weights = model.predict(features(), "train")["y"]
    assert error(model.predict(features(), "trained")["y"], features()["x"] @ weights) < ROUNDING
    assert "exact from now on" in caplog.text


@pytest.mark.parametrize(("signature", "reason"), [("holed", "finite"), ("offset", "accuracy")])
def test_a_table_that_int8_does_not_suit_takes_bfloat16(signature, reason):
    request = {"ids": np.arange(100, dtype=np.int32)}
    model = load(awkward(), [request], signature)
    [table] = model.calibration.layers
    assert table.precision == "bfloat16" and reason in table.reason
    assert (
        ROUNDING
        < error(model.predict(request, signature)["y"], tensorflows(awkward(), request, signature))
        < 2**-8
    )


def test_bfloat16_says_so_if_the_processor_lacks_it(monkeypatch):
    monkeypatch.setattr("unflow.compiler.backends.llvm.tiled.narrow.instruction_for", lambda precision: "")
    with pytest.warns(unflow.PrecisionWarning, match="no instructions .* only tables are narrow") as caught:
        model = load(ranker(), [ranked()], precision="bfloat16")
    assert precisions(model) == {"items": "bfloat16", "first": "exact", "second": "exact", "head": "exact"}
    assert caught[0].filename == __file__
    with pytest.warns(unflow.PrecisionWarning, match="no instructions .* stays exact"):
        model = load(delicate(), [features()], precision="bfloat16")
    assert error(model.predict(features())["y"], tensorflows(delicate(), features())) < ROUNDING


@pytest.mark.skipif(not backend.has_instructions("bfloat16"), reason="no products of bfloat16")
def test_bfloat16_products_are_guarded():
    model = load(ranker(), [ranked()], precision="bfloat16")
    assert precisions(model)["second"] == "bfloat16"
    assert ROUNDING < error(model.predict(ranked(1))["scores"], tensorflows(ranker(), ranked(1))) < 0.01


def test_a_model_with_nothing_to_gain_says_so():
    from serving.models import plus

    with pytest.warns(unflow.PrecisionWarning, match="No layer or table would gain"):
        assert load(plus(1), [{"x": [2.0]}]).predict({"x": [4.0]})["y"] == 3


def test_endless_requests_are_cut_short(monkeypatch):
    monkeypatch.setattr(guard, "MOST_REQUESTS", 3)
    calibration = load(ranker(), iter(ranked, None)).calibration
    assert calibration.requests == 3 and calibration.notes == ["Only the first 3 requests were used."]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": None}, "needs calibration requests"),
        ({"calibration": []}, "there are none"),
        ({"calibration": 3}, "must be a file"),
        ({"calibration": "missing.json"}, "missing.json"),
        ({"calibration": [ranked(), {"id": [1]}]}, "calibration request 2: .*no input 'id'"),
        ({"calibration": {"ids": [[0, 1, 2, 10**6]]}}, "calibration request 1: .*1000000"),
        ({"calibration": ranked(rows=0)}, "only empty outputs"),
        ({"precision": "int4"}, "'int8' or 'bfloat16'"),
        ({"precision": None}, "need a precision"),
        *(({"tolerance": each}, "finite number") for each in (-1, np.nan, np.inf, "0.1")),
    ],
)
def test_what_cannot_be_measured_is_refused(options, message):
    with pytest.raises(unflow.Error, match=message):
        unflow.load(ranker(), **{"precision": "int8", "calibration": ranked(), **options})
