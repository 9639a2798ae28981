"""Embedding tables in int8 and bfloat16, held to TensorFlow's answers and to the formats' own bounds."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from narrow_models import ROWS, error, normal, ranker, tensorflows
from serving import models

import unflow
from unflow.compiler.plan import Options
from unflow.formats import open_model
from unflow.model.precision.goal import goal_for
from unflow.prims.narrow_rows import has_lost_rows, narrowed, widened

BOUNDS = {"int8": 0.01, "bfloat16": 2**-9 * 1.2}
"""On normal numbers: a peak of 3 deviations in 127 steps over sqrt(12), and half a unit of 8 bits."""
LOOK_UPS = "gather", "gather_nd", "blocks", "segments", "bags", "weighted", "sharded"


@models.exported
def look_ups(tf):
    """Rows of 19 numbers fill two vectors and leave a rest."""
    ids, table = tf.placeholder(tf.int64, [None, 3]), tf.Variable(normal(ROWS, 19))
    shards = [tf.Variable(normal(ROWS // 2, 19, seed=seed)) for seed in (1, 2)]
    where = tf.where(ids >= 0)
    sparse = tf.SparseTensor(where, tf.gather_nd(ids, where), tf.shape(ids, out_type=tf.int64))
    weights = sparse.with_values(tf.cast(sparse.values % 7 + 1, tf.float32))
    outputs = {
        "gather": tf.gather(table, ids),
        "gather_nd": tf.gather_nd(table, ids[..., None]),
        "blocks": tf.gather(tf.Variable(normal(ROWS, 2, 10)), ids),
        "segments": tf.sparse.segment_mean(table, sparse.values, where[:, 0]),
        "bags": tf.nn.safe_embedding_lookup_sparse([table], sparse, combiner="sqrtn"),
        "weighted": tf.nn.safe_embedding_lookup_sparse([table], sparse, weights, combiner="sum"),
        "sharded": tf.nn.safe_embedding_lookup_sparse(shards, sparse, partition_strategy="mod"),
    }
    return {name: ({"ids": ids}, {"y": y}) for name, y in outputs.items()}


def ids(seed):
    return {"ids": np.random.default_rng(seed).integers(ROWS, size=(50, 3))}


@pytest.mark.parametrize("machine_code", [False, True])
@pytest.mark.parametrize("precision", BOUNDS)
def test_every_kind_of_look_up_reads_a_narrow_table(precision, machine_code):
    requests = [{"signature_name": name, "inputs": ids(0)} for name in LOOK_UPS]
    options = Options(machine_code=machine_code, strict=True)
    model = unflow.Model(open_model(look_ups()), options, goal=goal_for(precision, requests, None))
    for name in LOOK_UPS:
        got, want = model.predict(ids(1), name)["y"], tensorflows(look_ups(), ids(1), name)
        assert 1e-4 < error(got, want) < BOUNDS[precision], name
        assert precision in model.plan(name)
        with pytest.raises(unflow.Error, match=r"is not in \[0, "):
            model.predict({"ids": [[0, 1, ROWS]]}, name)


def test_a_tight_tolerance_takes_bags_to_bfloat16():
    requests = [{"signature_name": name, "inputs": ids(0)} for name in ("bags", "sharded")]
    model = unflow.load(look_ups(), precision="int8", calibration=requests, tolerance=0.003)
    assert {layer.precision for layer in model.calibration.layers} == {"bfloat16"}


def test_each_row_is_within_half_a_step_of_its_own():
    table = normal(76, 19) * np.float32(10) ** np.arange(-38, 38, dtype=np.float32)[:, None]
    table[3] = 0
    copy = narrowed(table, "int8")
    steps = np.maximum(np.abs(table).max(1, keepdims=True) / 127, np.finfo("f").tiny)
    assert not has_lost_rows(copy) and (np.abs(widened(copy, "int8") - table) <= steps * 0.505).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, np.finfo("f").max])
def test_only_bfloat16_holds_extreme_numbers(value):
    table = np.float32([[1.2345, value, -3]])
    assert has_lost_rows(narrowed(table, "int8"))
    want = np.clip(table, None, np.inf if value == np.inf else ml_dtypes.finfo(ml_dtypes.bfloat16).max.item())
    got = widened(narrowed(table, "bfloat16"), "bfloat16")
    np.testing.assert_array_equal(got, want.astype(ml_dtypes.bfloat16).astype("f"))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux pages weights out")
def test_a_large_table_is_never_in_memory_whole():
    script = """
import re, sys, numpy, unflow
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
def load(path, ids):
    return unflow.load(path, precision="int8", calibration={"ids": ids})
load(sys.argv[2], [[0, 1, 2, 3]] * 64)  # It brings in the libraries.
before, ids = peak(), numpy.arange(0, 500_000, 1000)  # More would bring in Numba.
got = load(sys.argv[1], ids).predict({"ids": ids})["y"]
print(peak() - before, abs(got / numpy.maximum(ids, 1) - 1)[1:].max())
"""
    growth, worst = subprocess.check_output(
        [sys.executable, "-c", script, models.table(), ranker()], text=True
    ).split()
    assert int(growth) < 0.75 * 4 * models.TABLE_ROWS * models.TABLE_WIDTH and 0 < float(worst) < 1 / 250
