"""Narrow precisions on a device, held to TensorFlow's answers."""

import pickle

import pytest
from narrow_models import error, ranked, ranker, tensorflows

import unflow


def load(precision="bfloat16", **options):
    return unflow.load(ranker(), device="xla:cpu", precision=precision, calibration=[ranked()], **options)


def narrow_nodes(model):
    return [line.rpartition("# ")[2] for line in model.plan().splitlines() if "in bfloat16" in line]


def measured(model):
    return error(model.predict(ranked())["scores"], tensorflows(ranker(), ranked()))


def test_bfloat16_narrows_the_products_and_leaves_the_tables():
    model = load()
    assert narrow_nodes(model) == ["'first'", "'second'", "'head'"]
    assert [layer.name for layer in model.calibration.layers] == ["first", "second", "head"]
    assert 1e-3 < measured(model) == pytest.approx(model.calibration.outputs[0].error, 0.01)
    assert measured(pickle.loads(pickle.dumps(model))) == measured(model)
    assert not model.fallbacks.counts


def test_the_guard_keeps_layers_exact_or_refuses():
    tolerance = 0.85 * load().calibration.outputs[0].error
    model = load(tolerance=tolerance)
    assert 0 < len(narrow_nodes(model)) < 3
    assert measured(model) <= tolerance
    with pytest.raises(unflow.Error, match="bfloat16 cannot meet the tolerance"):
        load(tolerance=1e-5)


def test_int8_is_refused():
    with pytest.raises(unflow.UnsupportedError, match="'xla:cpu' has no products in int8"):
        load("int8")
