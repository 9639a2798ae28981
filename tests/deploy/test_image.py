"""The image's scripts, with the Dockerfile's environment, but outside a container."""

import json
import os
import re
import socket
import sys
from pathlib import Path

import pytest
import yaml
from serving import harness, models

from unflow.serving import ports
from unflow.serving.settings import Settings

DEPLOY = Path(__file__).parents[2] / "deploy"
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
IMAGE_ENV = dict(
    pair.split("=") for line in re.findall(r"(?m)^ENV (.*)", DOCKERFILE) for pair in line.split()
)
ENTRY_POINT = DEPLOY / Path(json.loads(re.search(r"(?m)^ENTRYPOINT (.*)", DOCKERFILE)[1])[0]).name


def environment(base_path, **changes):
    path = os.pathsep.join([str(DEPLOY), os.path.dirname(sys.executable), os.environ["PATH"]])
    return {"PATH": path, "MODEL_NAME": IMAGE_ENV["MODEL_NAME"], "MODEL_BASE_PATH": base_path} | changes


def free_ports():
    return f"--port={harness.free_port()}", f"--rest_api_port={harness.free_port()}"


def test_the_entry_point_serves_the_named_model_and_its_arguments_win(tmp_path):
    models.install(models.plus(1), tmp_path / "my models" / "ranker" / "1")
    env = environment(tmp_path / "my models", MODEL_NAME="ranker", UNFLOW_HOST="localhost")
    with harness.Server(*free_ports(), env=env, program=ENTRY_POINT) as server:
        assert "http://localhost:" in server.log and server.offset("ranker") == 1
    assert server.process.returncode == 0  # SIGTERM reached the server itself, and not a shell.


def test_a_config_file_replaces_the_named_model(tmp_path):
    models.install(models.plus(2), tmp_path / "other" / "1")
    config = tmp_path / "models.config"
    config.write_text(
        f'model_config_list {{ config {{ name: "other" base_path: "{tmp_path}/other" '
        'model_platform: "tensorflow" } }'
    )
    flags = *free_ports(), f"--model_config_file={config}"
    with harness.Server(*flags, env=environment(tmp_path), program=ENTRY_POINT) as server:
        assert (server.offset("other"), server.offset("model")) == (2, 404)


def test_the_entry_point_takes_sagemakers_argument(tmp_path):
    models.install(models.plus(3), tmp_path / "1")
    env = environment(tmp_path / "absent", SAGEMAKER_BIND_TO_PORT=(port := harness.free_port()))
    with harness.Server("serve", tmp_path, "--grpc-port=0", env=env, program=ENTRY_POINT) as server:
        assert (server.port, server.http("/ping").status) == (port, 200)
        reply = server.http("/invocations", '{"instances": [2.0]}', {"Content-Type": "application/json"})
        assert json.loads(reply.data) == {"predictions": [4]}


def test_the_kserve_runtime_serves_both_protocols_and_its_metrics(tmp_path):
    models.install(models.plus(4), tmp_path / "1")
    spec = yaml.safe_load((DEPLOY / "kserve.yaml").read_text())["spec"]
    [container] = spec["containers"]
    program, *arguments = (
        word.replace("{{.Name}}", "ranker").replace("/mnt/models", str(tmp_path))
        for word in container["command"] + container["args"]
    )
    assert f"--http-port={spec['annotations']['prometheus.kserve.io/port']}" in arguments
    arguments += ["--http-port=0", "--grpc-port=0"]
    with harness.Server(*arguments, env=environment(tmp_path), program=program) as server:
        assert server.offset("ranker") == 4
        assert server.http("/v2/models/ranker/ready").status == 200
        assert b"request_count" in server.http(spec["annotations"]["prometheus.kserve.io/path"]).data


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this system has no IPv6")
def test_the_images_host_is_every_address_of_both_families():
    # The port is only bound. Nothing listens on it, so the test stays on loopback.
    with ports.reserve(Settings(host=IMAGE_ENV["UNFLOW_HOST"], http_port=0, grpc_port=0)).http as bound:
        assert bound.getsockname()[0] == "::"
        assert not bound.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)


def test_the_images_host_works_on_a_system_without_ipv6(monkeypatch):
    monkeypatch.setattr(socket, "has_dualstack_ipv6", lambda: False)
    with ports.reserve(Settings(host=IMAGE_ENV["UNFLOW_HOST"], http_port=0, grpc_port=0)).http as bound:
        assert bound.getsockname()[0] == "0.0.0.0"
