"""A server whose models run on XLA."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from narrow_models import error, ranked, ranker, tensorflows
from serving import harness, models

from unflow import example
from unflow.serving import device
from unflow.serving.settings import Batching, Settings


def test_one_process_serves_requests_from_programs_that_were_ready():
    with harness.serve("--example", "--device", "xla:cpu", "--max-batch", "4") as server:

        def scores(_):
            return server.rest("example:predict", {"inputs": example.REQUEST})[1]["outputs"]

        with ThreadPoolExecutor(4) as pool:
            for got in pool.map(scores, range(8)):
                np.testing.assert_allclose(got, models.example_answer(), rtol=1e-5)
        assert b'reason="compiling"' not in server.http("/monitoring/prometheus/metrics").data


def test_by_default_one_process_joins_requests_in_bfloat16_too(tmp_path):
    np.savez(seen := tmp_path / "seen.npz", **ranked())
    flags = "--name=ranker", "--precision=bfloat16", "--calibration", seen
    env = {"UNFLOW_DEVICE": "xla:cpu", "UNFLOW_WORKERS": None}
    with harness.serve(ranker(), *flags, env=env) as server:

        def scores(row):
            return server.rest("ranker:predict", {"instances": [row.tolist()]})[1]["predictions"][0]

        with ThreadPoolExecutor(8) as pool:
            got = np.float32(list(pool.map(scores, ranked(1)["ids"])))
        metrics = server.http("/monitoring/prometheus/metrics").data
    assert 1e-3 < error(got, tensorflows(ranker(), ranked(1))) < 0.02
    assert b"batching_session:input_batch_size_sum{} 64" in metrics
    assert b'source="xla"' not in metrics


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--device", "xla:cpu", "--workers", "2"], "one process owns"),
        (["--device", "gpu"], "is not a device"),
        (["--device", "xla:cpu", "--precision", "int8"], "no products in int8"),
    ],
)
def test_a_server_that_cannot_have_its_device_does_not_start(flags, message):
    command = harness.command("serve", "--example", "--http-port", "0", *flags)
    ended = subprocess.run(command, capture_output=True, text=True, env=harness.environment())
    assert ended.returncode == 1
    assert message in ended.stderr


def test_a_device_has_one_worker_and_joins_requests_unless_told_otherwise():
    taken = device.take(Settings(device="xla:cpu", workers=0))
    assert (taken.workers, taken.batching.max_rows, taken.batching.wait) == (1, 64, 0)
    assert device.take(Settings(device="xla:cpu", joins=False)).batching is None
    assert device.take(Settings(device="xla:cpu", batching=Batching(8))).batching.max_rows == 8


def test_tf_servings_memory_fraction_reaches_the_gpus_client(monkeypatch):
    import argparse

    import jax
    from jaxlib.xla_client import generate_pjrt_gpu_plugin_options as client_options

    from unflow.cli import tf_serving

    opened = []
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(jax, "local_devices", lambda backend: opened.append(client_options()) or [backend])
    tf_serving.add_arguments(parser := argparse.ArgumentParser())
    flags = ["--model_base_path=/models", "--device=cuda", "--per_process_gpu_memory_fraction=0.4"]
    device.take(tf_serving.settings_of(parser.parse_args(flags)))
    assert opened[0]["memory_fraction"] == 0.4
