import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from serving import harness, models, open_inference
from serving.harness import floats, grpc_request, lists, on_each_worker, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
OK_COUNT = 'serving:request_count{model_name="plus",status="OK"}'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("workers")


@pytest.fixture(scope="module")
def server(folder):
    models.install(models.plus(1), folder / "plus" / "1")
    (folder / "models.config").write_text(models.config(plus=folder / "plus", counter=models.counter()))
    (folder / "plugin.py").write_text("import os\nprint(f'plugin in {os.getpid()}', flush=True)\n")
    with harness.serve(
        "--config", folder / "models.config", "--workers=2", "--plugin", folder / "plugin.py"
    ) as running:
        yield running


def add(server, delta):
    return server.rest("counter:predict", {"inputs": delta})[1]["outputs"]


def test_plugins_are_imported_in_every_worker(server):
    assert len(server.workers()) == 2
    assert all(f"plugin in {pid}\n" in server.log for pid in server.workers())


def test_a_model_with_state_behaves_as_one(server):
    start = add(server, 0)
    assert on_each_worker(server, lambda: add(server, 1)) == [start + 1, start + 2]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: add(server, 1), range(100)))
    assert add(server, 0) == start + 102


def test_a_stream_keeps_the_order_of_updates_that_the_supervisor_makes(server):
    start, request = add(server, 0), open_inference.as_message("counter", {"delta": np.float32(1)})
    replies = open_inference.stream(server, [request] * 20)
    counts = [open_inference.arrays_of_message(reply.infer_response)["count"] - start for reply in replies]
    assert counts == list(range(1, 21))


def test_metrics_add_up_across_workers(server):
    before = server.metric(OK_COUNT)
    on_each_worker(server, lambda: server.offset("plus"))
    assert lists(server.grpc("Predict", grpc_request("plus", {"x": floats(0)}))) == {"y": [1]}
    assert server.metric(OK_COUNT) == before + 3


def test_a_new_version_reaches_every_worker(server, folder):
    models.install(models.plus(2), folder / "plus" / "2")
    until(lambda: server.offset("plus") == 2 and server.states("plus")[1] == "END")
    assert on_each_worker(server, lambda: server.offset("plus")) == [2, 2]


def test_dead_workers_are_replaced_with_the_same_answers_state_and_counts(server, folder):
    offset, count, counted = server.offset("plus"), add(server, 1), server.metric(OK_COUNT)
    shutil.rmtree(folder / "plus")
    server.replace_workers()
    assert on_each_worker(server, lambda: (server.offset("plus"), add(server, 0))) == [(offset, count)] * 2
    assert server.metric(OK_COUNT) == counted + 2


def megabytes(pids):
    texts = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids]
    return sum(int(re.search(r"^Pss: +(\d+)", text, re.MULTILINE)[1]) for text in texts) / 1000


def test_embeddings_are_in_memory_once(server):
    pids = {server.process.pid, *server.workers()}
    ids = np.arange(0, models.TABLE_ROWS, 16, dtype=np.int32)  # One in every page.

    def use_table():
        assert server.reload(models.config(table=models.table())).status.error_code == 0
        assert on_each_worker(server, lambda: server.eas("table", {"ids": ids})) == [{"y": ids.tolist()}] * 2
        return megabytes(pids)

    loaded = use_table()
    server.reload(models.config())
    until(lambda: megabytes(pids) < loaded - 100)
    before = megabytes(pids)  # With the libraries that its kernels brought.
    assert use_table() - before < 1.5 * 128


def test_no_worker_has_a_copy_of_large_dense_weights(server):
    server.reload(models.config())
    before = megabytes(server.workers())
    assert server.reload(models.config(dense=models.dense())).status.error_code == 0
    x = {"x": np.ones((1, 4096), np.float32)}
    assert on_each_worker(server, lambda: server.eas("dense", x)) == [{"y": [4096]}] * 2
    assert megabytes(server.workers()) - before < 0.5 * 128
    assert server.rest("dense/metadata")[0] == 200


def test_workers_and_their_files_do_not_outlive_the_supervisor(tmp_path):
    with harness.serve(models.plus(1), "--workers=2", env={"TMPDIR": tmp_path}) as server:
        workers = server.workers()
        server.process.kill()
        until(lambda: not any(map(_runs, workers)))
        assert not list(tmp_path.glob("unflow-*"))


def test_workers_are_replaced_and_versions_load_after_tmpdir_has_been_emptied(tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    (file := tmp_path / "models.config").write_text(
        models.config(words=tmp_path / "words", plus=tmp_path / "plus", counter=models.counter())
    )
    models.install(models.vocabulary(), tmp_path / "words" / "1")
    models.install(models.plus(1), tmp_path / "plus" / "1")

    def answers():
        return server.rest("words:predict", {"inputs": ["c"]})[1], server.offset("plus"), add(server, 0)

    with harness.serve("--config", file, "--workers=2", env={"TMPDIR": temporary}) as server:
        add(server, 5)
        shutil.rmtree(tmp_path / "words")
        for folder in temporary.iterdir():
            shutil.rmtree(folder.rename(tmp_path / "cleaned"))
        server.replace_workers()
        assert on_each_worker(server, answers) == [({"outputs": [2]}, 1, 5)] * 2
        models.install(models.plus(2), tmp_path / "plus" / "2")
        until(lambda: server.offset("plus") == 2)
    assert not list(temporary.iterdir())


def _runs(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False
