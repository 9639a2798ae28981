"""On a Ray cluster of one node, which is bound to loopback."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from batch.models import as_csv, assert_ranked, many_rows, ranker
from serving.harness import environment, free_port
from serving.models import plus

import unflow.ray
from unflow import proto
from unflow.cli import main

# As a plugin, it runs in each actor. It counts the models that arrive, and kills the first actor that
# is half-way through saving 2.csv.
SPY = """
import os, signal
from pathlib import Path
from unflow.batch.scoring import Scorer

here = Path(__file__).parent
if os.getpid() != {driver}:
    with open(here / "loads", "a") as loads:
        print(os.getpid(), file=loads)
    score = Scorer.score

    def dying(self, part):
        for number, scored in enumerate(score(self, part)):
            if number == 1 and part.names[0].endswith("2.csv") and not (here / "killed").exists():
                (here / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            yield scored

    Scorer.score = dying
"""

# In place of a cluster, Ray starts many processes that do nothing, on one core, so that they race.
BESIDE_GRPC = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import grpc, ray, unflow.ray
from ray._private import services

channel = grpc.insecure_channel("127.0.0.1:{port}")
search = os.pathsep.join(["/absent"] * 2000 + [os.environ["PATH"]])  # It delays `exec`.

def start(*_, **__):
    started = [services.start_ray_process(["true"], "idle", False, {{"PATH": search}}) for _ in range(30)]
    print({{each.process.wait() for each in started}})

ray.init = start
unflow.ray.init()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="gRPC's poller is another one elsewhere")
def test_rays_processes_start_though_a_grpc_channel_is_open():
    command = [sys.executable, "-c", BESIDE_GRPC.format(port=free_port())]
    env = environment(GRPC_ENABLE_FORK_SUPPORT=None)
    assert subprocess.check_output(command, env=env, text=True) == "{0}\n"


@pytest.fixture(scope="module")
def ray():
    folder = tempfile.mkdtemp(prefix="ray")  # Short, for its sockets.
    unflow.ray.init(num_cpus=2, object_store_memory=100 << 20, _temp_dir=folder, log_to_driver=False)
    yield sys.modules["ray"]
    sys.modules["ray"].shutdown()
    shutil.rmtree(folder, ignore_errors=True)


def test_the_cluster_is_on_loopback_without_the_process_that_reports_and_probes(ray):
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    assert "dashboard" not in ray._private.worker._global_node.all_processes
    assert ray.get(ray.remote(lambda: os.environ["RAY_USAGE_STATS_ENABLED"]).remote()) == "0"


def test_the_job_gives_the_local_rows_once_though_an_actor_is_killed(ray, tmp_path):
    rows, data = many_rows(30_000), tmp_path / "data"
    data.mkdir()
    for number in range(5):
        part = {key: each[5000 * number :][:5000] for key, each in rows.items()}
        (data / f"{number}.csv").write_text(as_csv(part) + "a,bad,row,x,1\n")
    pq.write_table(pa.table(rows)[25_000:], data / "5.parquet")
    (tmp_path / "spy.py").write_text(SPY.format(driver=os.getpid()))

    def run(name, *options):
        output, rejects = tmp_path / f"{name}.parquet", tmp_path / f"{name}.jsonl"
        arguments = [ranker(), data, "--keep", "id", "-o", output, "--rejects", rejects, *options]
        assert main(["predict", *map(str, arguments)]) == 0
        return pq.read_table(output).to_pydict(), rejects.read_text()

    scores, rejects = run("ray", "--ray", "--plugin", tmp_path / "spy.py")
    assert (tmp_path / "killed").exists()
    assert (scores, rejects) == run("local")
    assert (scores["id"], rejects.count("\n")) == (rows["id"], 5)
    assert_ranked(scores, rows)
    loads = (tmp_path / "loads").read_text().split()
    assert len(loads) == len(set(loads)) <= 3


def test_a_bad_row_on_an_actor_is_named(ray, tmp_path, capsys):
    (tmp_path / "a.csv").write_text("city,item,price,count\na,b,x,1\n")
    assert (
        main(["predict", str(ranker()), str(tmp_path / "a.csv"), "-o", str(tmp_path / "o.csv"), "--ray"]) == 1
    )
    assert "a.csv, row 2, column 'price': 'x' is not a number" in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["a.csv"]


def test_a_replica_reserves_its_gpu_and_keeps_to_its_share():
    def bound(**options):
        deployment = unflow.ray.application(plus(2), "half", **options)._bound_deployment
        return deployment.ray_actor_options.get("num_gpus"), deployment.init_args[0].device_memory_share

    assert bound(device="xla:cpu") == (None, 0)
    assert bound(device="cuda") == (1, 0.95)
    assert bound(device="cuda", ray_actor_options={"num_gpus": 0.5}) == (0.5, 0.475)
    with pytest.raises(unflow.InputError, match="Ray gives each actor its GPU"):
        bound(device="cuda:1")


def listening():
    """The addresses on which the cluster's processes listen."""
    import psutil  # Ray brings it.

    ours = {process.pid for process in psutil.Process().children(recursive=True)}
    found = [
        each.laddr.ip for each in psutil.net_connections() if each.status == "LISTEN" and each.pid in ours
    ]
    assert found
    return found


def test_two_replicas_answer_eas_and_rest(ray, tmp_path):
    from ray import serve

    port = free_port()
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    application = unflow.ray.application(plus(2), "half", token="secret", num_replicas=2)
    serve.run(application, route_prefix="/scoring")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, body=None, token="secret"):
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/scoring{path}", body, {"Authorization": token}
        )
        with opener.open(request) as reply:
            return reply.read()

    def rest(x):
        return json.loads(ask("/v1/models/half:predict", json.dumps({"instances": [x]}).encode()))[
            "predictions"
        ]

    def eas(x):
        request = proto.PredictRequest(signature_name="serving_default")
        request.inputs["x"].dtype = 1
        request.inputs["x"].array_shape.dim.append(1)
        request.inputs["x"].float_val.append(x)
        reply = proto.PredictResponse.FromString(ask("/api/predict/half", request.SerializeToString()))
        return list(reply.outputs["y"].float_val)

    def answered_by_replica():
        logs = Path(ray._private.worker._global_node.get_logs_dir_path(), "serve").glob("replica_*")
        return np.array([len(re.findall(r"POST \S+ 200", log.read_text())) for log in sorted(logs)])

    try:
        for call in (eas, rest):
            for _ in range(20):  # Ray's router may favour one replica for a while.
                before = answered_by_replica()
                with ThreadPoolExecutor(8) as pool:
                    assert list(pool.map(call, range(100))) == [[x / 2 + 2] for x in range(100)]
                if (answered_by_replica() - before > 8).all():
                    break
            assert (answered_by_replica() - before > 8).tolist() == [True, True]
        with pytest.raises(urllib.error.HTTPError, match="401"):
            ask("/v1/models/half", token="wrong")
        assert {address.removeprefix("::ffff:") for address in listening()} <= {"127.0.0.1", "::1"}
    finally:
        serve.shutdown()
