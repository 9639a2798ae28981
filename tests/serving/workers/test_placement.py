"""Without --workers, the server starts as many as help and fit."""

import os
import sys
import tempfile

import pytest
from serving import harness, models
from serving.harness import on_each_worker, until

from unflow._process import memory
from unflow._process.cpus import available_cpus
from unflow.serving.ports import Ports
from unflow.serving.servable import Source
from unflow.serving.settings import MIB, Settings
from unflow.serving.versions.catalog import Catalog, Route
from unflow.serving.versions.copies import Scratch
from unflow.serving.workers import balancing, member, placement
from unflow.serving.workers.balancing import Crowd
from unflow.serving.workers.placement import Need
from unflow.serving.workers.supervisor import Supervisor

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the default is one process")


@pytest.mark.skipif(available_cpus() < 2, reason="needs two cores")
def test_a_small_model_gets_every_core_and_one_with_state_stays_one(tmp_path):
    models.install(models.plus(1), tmp_path / "plus" / "1")
    (config := tmp_path / "config").write_text(
        models.config(plus=tmp_path / "plus", counter=models.counter())
    )
    cores = sorted(os.sched_getaffinity(0))[:2]
    command = ["-c", ",".join(map(str, cores)), *harness.command("serve", "--http-port=0", "--grpc-port=0")]
    with harness.Server(
        *command, f"--config={config}", program="taskset", env={"UNFLOW_WORKERS": None}
    ) as server:
        assert len(server.workers()) == 2
        assert on_each_worker(
            server, lambda: server.rest("counter:predict", {"inputs": 1})[1]["outputs"]
        ) == [1, 2]
        models.install(models.plus(2), tmp_path / "plus" / "2")
        until(lambda: server.states("plus")[1] == "END")
        assert on_each_worker(server, lambda: server.offset("plus")) == [2, 2]
    assert server.process.returncode == 0


def test_a_server_that_needs_no_workers_serves_alone_and_copies_nothing(tmp_path):
    with harness.serve(
        models.counter(), "--name=m", env={"UNFLOW_WORKERS": None, "TMPDIR": tmp_path}
    ) as server:
        assert server.rest("m:predict", {"inputs": 3}) == (200, {"outputs": 3})
        assert server.metric('serving:request_count{model_name="m",status="OK"}') == 1
        assert not server.workers() and not list(tmp_path.glob("unflow-*"))
        assert server.reload(models.config(plus=models.plus(1))).status.error_code == 0
        assert server.offset("plus") == 1 and not server.workers()
    assert server.process.returncode == 0


def serves_alone(model):
    """Whether a supervisor that may start two workers ends up with the model, and without them."""
    supervisor = Supervisor(Settings(workers=0), scratch := Scratch(), Ports(None, None, None))
    try:
        supervisor.load(source := Source("m", 1, str(model), str(model), 0))
        supervisor.route({"m": Route({1: source})})
        return not supervisor.open_ports() and supervisor.own.find("m").source == source
    finally:
        supervisor.stop()
        scratch.remove()


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.setattr(placement, "available_cpus", lambda: 2)


@pytest.mark.usefixtures("two_cores")
class TestOneProcess:
    def test_for_a_model_with_much_work_in_a_row(self, caplog):
        assert serves_alone(models.convolution()) and "one process" not in caplog.text

    def test_where_memory_is_short(self, monkeypatch, caplog):
        monkeypatch.setattr(memory, "total_memory", lambda: 300 * MIB)
        assert serves_alone(models.plus(1)) and "too little memory" in caplog.text

    def test_where_there_is_no_temporary_folder(self, monkeypatch, caplog, tmp_path):
        model = models.plus(1)
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
        assert serves_alone(model) and "TMPDIR" in caplog.text

    def test_where_workers_do_not_start(self, monkeypatch, caplog):
        monkeypatch.setattr(member, "_MAIN", "")
        assert serves_alone(models.plus(1)) and "a worker did not start" in caplog.text


@pytest.mark.parametrize("model", [models.toolbox, models.echo, models.frozen, models.vocabulary])
def test_loops_tables_and_unknown_ranks_do_not_count_as_much_work(model):
    servable = Catalog(Settings()).open(Source("m", 1, str(model()), str(model()), 0), 1)
    assert not placement.gains_by_threads(servable)


def test_the_cores_are_shared_out_by_the_threads_of_a_run_and_plugins_get_one_process(monkeypatch):
    monkeypatch.setattr(placement, "available_cpus", lambda: 8)
    given = [{}, {"op_threads": 3}, {"op_threads": 16}, {"plugins": ("p",)}, {"model_plugins": (("m", "p"),)}]
    assert [placement.most_workers(Settings(**each)) for each in given] == [8, 2, 1, 1, 1]


def test_workers_take_at_most_half_of_the_memory_that_their_shared_files_leave(monkeypatch):
    monkeypatch.setattr(memory, "total_memory", lambda: 4000 * MIB)
    needs = [Need(), Need(in_each=400 * MIB), Need(400 * MIB, once=2000 * MIB), Need(once=5000 * MIB)]
    assert list(map(placement.affordable_workers, needs)) == [20, 4, 2, 0]


def test_folders_in_memory_are_told_from_others():
    assert memory.is_in_memory("/dev/shm") and not memory.is_in_memory("/proc")


@pytest.mark.parametrize(
    ("crowds", "surpluses"),
    [
        ([(32, 1), (0, 0)], [16, 0]),
        ([(32, 0.1), (0, 0)], [0, 0]),
        ([(18, 1), (14, 1)], [0, 0]),
        ([(1, 1), (0, 0)], [0, 0]),
        ([(3, 1), (1, 1), (0, 0), (0, 0)], [2, 0, 0, 0]),
    ],
)
def test_only_a_busy_worker_with_far_more_than_its_share_ends_connections(crowds, surpluses):
    assert balancing.surpluses([Crowd(*each) for each in crowds]) == surpluses
