"""Choosing a device, what is sent to it, what is compiled for it, and how it fails."""

import gc
import os
import pickle
import subprocess
import sys
import types
import weakref

import jax
import numpy as np
import pytest
from on_device import OnDevice
from oracle import floats, tf

import unflow
from unflow import example
from unflow._process import background
from unflow.compiler.backends.xla import cache, compiling, devices, executable, programs


def dense(**options):
    return OnDevice(lambda x: tf.nn.relu(x @ floats(8, 4) + 1), [None, 8], **options)


@pytest.fixture
def compilations(monkeypatch):
    """The StableHLO of each program that XLA is asked to compile."""
    seen, compile = [], jax.stages.Lowered.compile

    def noting(lowered, **options):
        seen.append(lowered.as_text())
        return compile(lowered, **options)

    monkeypatch.setattr(jax.stages.Lowered, "compile", noting)
    return seen


def test_jax_is_imported_only_for_a_device():
    script = """if True:
        import sys, unflow, unflow.cli, unflow.serving.server, unflow.tools.profiling
        from unflow import example
        unflow.load(example.PATH).plan()
        assert not {"jax", "jaxlib"} & sys.modules.keys()
        sys.modules["jax"] = None
        unflow.load(example.PATH, device="cuda")
    """
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "UnsupportedError: The device 'cuda' needs jax, of the extra 'cuda'" in errors


def test_the_plan_and_the_profile_show_what_runs_on_xla(monkeypatch):
    from unflow.tools.profiling import profile

    monkeypatch.setenv("UNFLOW_DEVICE", "xla:cpu")
    model = unflow.load(example.PATH)
    assert "\nxla:\n" in pickle.loads(pickle.dumps(model)).plan()
    assert "xla" not in unflow.load(example.PATH, device="cpu").plan()
    found = profile(example.PATH, example.REQUEST, runs=1)
    assert ["xla"] in [node.places for node in found.nodes]
    assert not found.fallbacks


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "", "cpu+tf32", 0])
def test_an_unknown_device_is_refused(name):
    with pytest.raises(unflow.InputError, match="is not a device"):
        unflow.load(example.PATH, device=name)


def test_a_missing_gpu_is_an_error():
    with pytest.raises(unflow.Error, match="'cuda:99' cannot be used") as caught:
        unflow.load(example.PATH, device="cuda:99")
    assert caught.value.code == "FAILED_PRECONDITION"


def test_a_gpu_is_opened_without_taking_its_memory(monkeypatch):
    """JAX's plugin for CUDA makes its client with these options, as it is first asked for devices."""
    from jaxlib.xla_client import generate_pjrt_gpu_plugin_options as client_options

    def two_gpus(backend):
        return [types.SimpleNamespace(name=f"{backend} {at}", options=client_options()) for at in range(2)]

    monkeypatch.setattr(jax, "local_devices", two_gpus)
    monkeypatch.setattr(os, "environ", {})
    gpu = devices.parse("cuda:1").open()
    assert (gpu.name, gpu.options["preallocate"], gpu.options["memory_fraction"]) == ("cuda 1", False, 0.95)
    assert os.environ == {}
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="true", XLA_PYTHON_CLIENT_MEM_FRACTION="0.7")
    assert devices.parse("cuda").open().options["memory_fraction"] == 0.7
    devices.limit_memory(0.25)
    gpu = devices.parse("cuda").open()
    assert (gpu.name, gpu.options["preallocate"], gpu.options["memory_fraction"]) == ("cuda 0", True, 0.25)
    with pytest.raises(unflow.Error, match="This process sees 2"):
        devices.parse("cuda:2").open()


def test_a_forked_child_gets_an_error_and_does_not_hang(monkeypatch):
    graph = dense()
    graph.check(floats(1, 8))
    monkeypatch.setattr(devices, "_opened_in", os.getppid())
    with pytest.raises(unflow.Error, match="forked"):
        graph.run(floats(1, 8))


@pytest.mark.parametrize(("device", "precision"), [("xla:cpu", "HIGHEST"), ("xla:cpu+tf32", "HIGH")])
def test_products_are_true_float32_unless_tf32_is_asked_for(compilations, device, precision):
    def build(x):
        return tf.nn.conv2d(x, floats(2, 2, 3, 3), 1, "VALID"), tf.matmul(x, x, transpose_b=True)

    with jax.default_matmul_precision("bfloat16"), jax.numpy_rank_promotion("raise"):
        OnDevice(build, [None, 3, 3, 3], device=device).check(floats(1, 3, 3, 3))
    products = [
        line for line in compilations[0].splitlines() if "dot_general" in line or "convolution" in line
    ]
    assert len(products) == 2
    assert all(f"precision {precision}>" in x or f"[{precision}, {precision}]" in x for x in products)
    assert not jax.config.jax_enable_x64
    assert jax.numpy.zeros(1).dtype == np.float32


def test_every_rule_for_images_and_text_lowers_for_cuda(monkeypatch):
    """JAX lowers for a platform that is absent, by that platform's own rules."""
    lowered, traced = [], compiling.traced

    def also_for_cuda(function, arguments, device):
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arguments]
        lowered.append(jax.jit(function).trace(*shapes).lower(lowering_platforms=("cuda",)).as_text())
        return traced(function, arguments, device)

    def build(x, ids):
        y = tf.nn.max_pool2d(tf.nn.conv2d(x, floats(2, 2, 3, 3), 1, "SAME"), 2, 2, "SAME")
        return tf.math.top_k(tf.nn.softmax(tf.cumsum(y, 1)), 2), tf.gather(floats(5, 2), ids) @ floats(2, 2)

    monkeypatch.setattr(compiling, "traced", also_for_cuda)
    OnDevice(build, [None, 4, 4, 3], (tf.int64, [None])).check(floats(3, 4, 4, 3), np.arange(3))
    assert "stablehlo.convolution" in lowered[0]


def test_weights_are_sent_once_and_freed_with_the_model(monkeypatch):
    sent, device_put = [], jax.device_put

    def noting(x, device):
        sent.append(weakref.ref(array := device_put(x, device)))
        return array

    monkeypatch.setattr(jax, "device_put", noting)
    graph = dense()
    for rows in (1, 3, 1):
        graph.check(floats(rows, 8))
    graph.fetches *= 2  # It has a plan of its own.
    graph.check(floats(1, 8))
    assert len(sent) == 1
    del graph
    gc.collect()
    assert sent[0]() is None


def test_small_tensors_make_one_transfer_each_way():
    def build(x, n, flags):
        return x @ floats(2, 2), tf.gather(floats(4, 3), n), ~flags

    graph = OnDevice(build, [None, 2], (tf.int64, [None]), (tf.bool, [None]))
    graph.check(floats(3, 2), np.arange(3), np.array([True, False, True]))
    [[compiled]] = [each.programs.values() for each in graph.executables]
    assert len(compiled.program._sent.types) == len(compiled.program._received.types) == 1


def test_a_served_call_never_waits_for_xla(monkeypatch):
    graph, jobs = dense(), []
    graph.check(floats(7, 8))
    graph.shared.is_serving = True
    monkeypatch.setattr(background.Job, "start", lambda job, work: jobs.append(work))
    graph.check(floats(2, 8))
    graph.check(floats(9, 8), passed_on="compiling")
    assert graph.buckets == [(8,)]
    for job in jobs:
        job()
    graph.check(floats(9, 8))
    assert graph.buckets == [(2,), (8,), (16,)]


def test_a_prepared_plan_has_its_padded_sizes(compilations):
    graph = dense()
    graph.shared.most_rows = 6
    graph.check(floats(1, 8))
    graph.plan.prepare()
    for rows in range(1, 9):
        graph.check(floats(rows, 8))
    assert graph.buckets == [(1,), (2,), (4,), (8,)]
    assert len(compilations) == 4


def test_the_least_recently_used_program_makes_room(monkeypatch):
    monkeypatch.setattr(executable, "MOST_PROGRAMS", 2)
    graph = dense()
    for rows in (1, 2, 1, 4):
        graph.run(floats(rows, 8))
    assert graph.buckets == [(1,), (4,)]


@pytest.mark.parametrize(
    "where", [(jax, "device_put"), (jax.stages.Lowered, "compile"), (programs.Program, "run")]
)
def test_running_out_of_device_memory_is_resource_exhausted(monkeypatch, where):
    def fail(*arguments, **options):
        raise jax.errors.JaxRuntimeError(
            "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes."
        )

    graph = dense()
    with monkeypatch.context() as patch, pytest.raises(unflow.Error, match="out of memory") as caught:
        patch.setattr(*where, fail)
        graph.run(floats(1, 8))
    assert caught.value.code == "RESOURCE_EXHAUSTED"
    graph.check(floats(1, 8))


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("UNFLOW_XLA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(compiling, "SECONDS_WORTH_CACHING", 0)
    return tmp_path / "cache"


def test_another_model_of_the_same_form_takes_its_program_from_the_disk(cache_folder, compilations):
    for seed in range(2):
        OnDevice(lambda x, seed=seed: x @ floats(8, 4, seed=seed), [None, 8]).check(floats(3, 8))
    assert len(compilations) == 1
    assert [x.stat().st_mode & 0o777 for x in (cache_folder, *cache_folder.iterdir())] == [0o700, 0o600]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda entry: entry.chmod(0o660),
        lambda entry: entry.parent.chmod(0o777),
        lambda entry: entry.write_bytes(entry.read_bytes()[:-1]),
        lambda entry: entry.symlink_to(entry.rename(entry.with_name("other"))),
        lambda entry: (entry.unlink(), os.mkfifo(entry)),
    ],
)
def test_an_entry_that_is_damaged_or_open_to_others_is_not_read(cache_folder, spoil):
    cache.write("key", b"program")
    assert cache.read("key") == b"program"
    spoil(cache_folder / "key.xla")
    assert cache.read("key") is None


def test_the_cache_of_another_user_is_neither_read_nor_written(cache_folder, monkeypatch):
    cache.write("key", b"program")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    cache.write("other", b"program")
    assert cache.read("key") is None
    assert os.listdir(cache_folder) == ["key.xla"]


def test_the_cache_drops_its_oldest_entries(cache_folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 2500)
    for age, key in enumerate("abc"):
        cache.write(key, bytes(1000))
        os.utime(cache_folder / f"{key}.xla", (age, age))
    assert sorted(os.listdir(cache_folder)) == ["b.xla", "c.xla"]
