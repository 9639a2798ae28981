import json
import socket
import subprocess
import sys

import numpy as np
import pytest
from serving import harness, models
from serving.harness import floats, grpc_request

import unflow
from unflow import example


def run(*arguments, cwd=None, **env):
    command, env = harness.command(*arguments), harness.environment(**env)
    return subprocess.run(command, capture_output=True, text=True, env=env, cwd=cwd, timeout=harness.PATIENCE)


def assert_refused(outcome, *words):
    assert outcome.returncode != 0
    assert outcome.stderr.startswith("unflow") and "Traceback" not in outcome.stderr, outcome.stderr
    assert all(str(word) in outcome.stderr for word in words), outcome.stderr


@pytest.mark.parametrize("command", [[], ["serve"], ["tf-serving"]])
def test_help_imports_nothing_heavy(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "unflow", *command, "--help"]
    outcome = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert outcome.stdout.startswith("usage: unflow")
    assert not any(name in outcome.stderr for name in ("numpy", "protobuf", "grpc", "uvloop"))


def test_the_example_gives_tensorflows_answers_to_the_request_that_it_prints():
    with harness.serve("--example") as server:
        pasted = subprocess.run(server.log.splitlines()[-1], shell=True, capture_output=True, check=True)
        np.testing.assert_allclose(json.loads(pasted.stdout)["outputs"], models.example_answer(), rtol=1e-5)
        scores = unflow.Client(f"{server.url}/api/predict/example").predict(example.REQUEST)["score"]
        np.testing.assert_allclose(scores, models.example_answer(), rtol=1e-5)
    assert min(scores[:2]) > 2 * scores[2]  # The user's interests come first.


def test_a_model_is_named_after_its_folder_and_gets_a_request_to_paste(tmp_path):
    with harness.serve(models.install(models.plus(1), tmp_path / "my ranker" / "7")) as server:
        pasted = subprocess.run(server.log.splitlines()[-1], shell=True, capture_output=True, check=True)
        assert json.loads(pasted.stdout) == {"outputs": [1]}
        assert server.states("my%20ranker") == {7: "AVAILABLE"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "COMMAND"),
        (["serve"], "MODEL"),
        (["serve", "nothing"], "nothing does not exist"),
        (["serve", "."], "no model"),
        (["serve", "ftp://host/model"], "s3://"),
        (["serve", "--example", "--htp-port=1"], "--htp-port"),
        (["serve", "--example", "--http-port=70000"], "port"),
        (["serve", "--example", "--workers=0"], "--workers"),
        (["serve", "--example", "--token-file=nothing"], "cannot read nothing"),
        (["serve", "--example", "--token-file=empty"], "is empty"),
        (["serve", "--example", "--tls-cert=text"], "PEM"),
        (["serve", "--example", "--plugin=nothing"], "plugin nothing"),
        (["serve", "--example", "--plugin=faulty"], "ZeroDivisionError"),
        (["serve", "--config=text"], "text: 1:1"),
        (["serve", "--config="], "cannot be empty"),
        (["serve", "--example", "--tls-cert="], "cannot be empty"),
        (["serve", "--example", "--warm-up="], "cannot be empty"),
        (["serve", "--example", "--name=caf\udce9"], "UTF-8"),
        (["serve", "--example", f"--host={'é' * 80}"], "cannot listen"),
        (["serve", "--example", "--\x1b[2J\n"], r"--\x1b[2J\n"),
        (["serve", "--example", "--max-batch=4", "--batch-wait=0", "--tls-key=text"], "need --tls-cert"),
        (["verify", "--example", "--log=text", "--ca-file="], "cannot be empty"),
        (["predict", "model", "text", "--keep=caf\udce9"], "UTF-8"),
        (["tf-serving", "--model_base_path=/m", "--token_file=text"], "--token-file"),
        (["tf-serving", "--model_base_path=/m", "--token=confidential"], "--token-file"),
        (["tf-serving", "--model_base_path=/m", "--ssl-config-file=text"], "--ssl_config_file"),
        (["tf-serving", "--model_base_path=/m", f"--file_system_poll_wait_seconds={2**40}"], "32 bits"),
        (["tf-serving", "--model_base_path=/m", f"--grpc_channel_arguments=a={2**70}"], "32 bits"),
        (["tf-serving"], "--model_base_path"),
        (["tf-serving", "--model_base_path=/m", "--enable_batching=maybe"], "maybe"),
        (["tf-serving", "--model_base_path=/m", "--use_alts_credentials"], "alts"),
        (["tf-serving", "--model_base_path=/m", "--port=0"], "--grpc_socket_path"),
        (["tf-serving", "--model_base_path=/m", "--batching_parameters_file=empty"], "--enable_batching"),
        (["tf-serving", "--model_base_path=/m", "--ssl_config_file=text"], "SSLConfig"),
    ],
)
def test_a_mistake_gets_one_clear_line(tmp_path, arguments, words):
    for name, text in {"empty": "\n", "text": "confidential", "faulty.py": "1 / 0"}.items():
        (tmp_path / name).write_text(text)
    outcome = run(*arguments, *["--http-port=0"] * (arguments[:1] == ["serve"]), cwd=tmp_path)
    assert_refused(outcome, words)
    assert outcome.stderr.count("\n") == 1
    assert "confidential" not in outcome.stderr or "--config=text" in arguments


@pytest.mark.parametrize("workers", [1, 2])
def test_a_damaged_file_is_named(tmp_path, workers):
    file = models.install(models.plus(1), tmp_path / "m") / "variables" / "variables.data-00000-of-00001"
    file.write_bytes(b"\xff" * file.stat().st_size)
    assert_refused(run("serve", tmp_path / "m", "--http-port=0", f"--workers={workers}"), file)


def test_unsupported_ops_are_named():
    assert_refused(run("serve", models.python_inside(), "--http-port=0"), "PyFunc")


def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_refused(run("serve", "--example", "--http-port=0", f"--grpc-port={port}"), port, "in use")


def test_a_model_that_fails_all_its_retries_ends_tf_serving(tmp_path):
    (tmp_path / "1").mkdir()
    retries = ["--max_num_load_retries=1", "--load_retry_interval_micros=1"]
    outcome = run("tf-serving", f"--port={harness.free_port()}", f"--model_base_path={tmp_path}", *retries)
    assert outcome.returncode == 1 and outcome.stderr.count("did not load") == 2


def test_tf_serving_prints_its_version():
    assert run("tf-serving", "--version").stdout.startswith("TensorFlow ModelServer: ")


def test_tf_serving_takes_the_flags_as_they_are(tmp_path):
    (tmp_path / "monitoring").write_text("prometheus_config: { enable: true, path: '/metrics' }  # Ours.")
    flags = f"""
        --model_name=first --model_name=m --model_base_path={models.toolbox()} --grpc_socket_path={tmp_path}/s
        --monitoring_config_file={tmp_path}/monitoring --enable_serialization_as_tensor_content=TRUE
        --enable_signature_method_name_check --enable_batching=0 --tensorflow_intra_op_parallelism=1
        --grpc_channel_arguments=grpc.max_receive_message_length=1000 --per_process_gpu_memory_fraction=0.5
        --from_the_future=1
    """
    with harness.tf_serving(*flags.split()) as server:
        assert "unknown argument --from_the_future" in server.log
        server.grpc_address = f"unix:{tmp_path}/s"
        reply = server.grpc("Predict", grpc_request("m", {"x": floats(2)}))
        assert reply.outputs["y"].tensor_content == floats(3).tobytes()
        assert (
            server.grpc("Predict", grpc_request("m", {"x": np.zeros(300, np.float32)}))[0]
            == "RESOURCE_EXHAUSTED"
        )
        assert (
            "has method"
            in server.rest("m:regress", {"signature_name": "classify", "examples": [{}]})[1]["error"]
        )
        assert b":tensorflow:serving:request_count" in server.http("/metrics").data
        assert server.http("/v1/models/m").getheader("Access-Control-Allow-Origin") is None
