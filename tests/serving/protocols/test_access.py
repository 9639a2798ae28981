import base64
import hashlib
import hmac
import json
import platform
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
from email.utils import formatdate

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from serving import harness, models, open_inference
from serving.harness import eas_request, floats, grpc_request

import unflow
from unflow import example
from unflow.serving.protocols import access
from unflow.serving.settings import Settings

TOKEN, DATE, BINARY = "secret", "Mon, 01 Jan 2024 00:00:00 GMT", "application/octet-stream"
X, JSON = {"x": floats(2)}, {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    token = tmp_path_factory.mktemp("token") / "token"
    token.write_bytes(b"\xef\xbb\xbfsecret\r\n")  # As Notepad saves it.
    with harness.serve(models.plus(2), "--name=demo", "--token-file", token) as running:
        yield running


def signed(body, path="/api/predict/demo", token=TOKEN, date=None):
    digest, date = hashlib.md5(body).hexdigest(), formatdate(usegmt=True) if date is None else date
    mac = hmac.digest(token.encode(), "\n".join(["POST", digest, BINARY, date, path]).encode(), "sha1")
    return {
        "Authorization": f"EAS {base64.b64encode(mac).decode()}",
        "Content-MD5": digest,
        "Content-Type": BINARY,
        "Date": date,
    }


@pytest.mark.parametrize(
    ("authorization", "allowed"),
    [
        (TOKEN, True),
        (f"Bearer {TOKEN}", True),
        (None, False),
        ("", False),
        ("Bearer ", False),
        ("secret2", False),
    ],
)
def test_the_token_guards_every_protocol(guarded, authorization, allowed):
    headers = {} if authorization is None else {"Authorization": authorization}
    for path, body in [
        ("/api/predict/demo", eas_request(X)),
        ("/api/predict/demo", None),
        ("/v1/models/demo:predict", '{"inputs": 1}'),
        ("/v1/models", None),
        ("/monitoring/prometheus/metrics", None),
        ("/metrics", None),
        ("/invocations", "[1]"),
        ("/v2/models/demo/infer", open_inference.as_json(X)),
        *((f"/v2/models/demo{route}", None) for route in ("", "/ready", "/config", "/stats")),
        *((f"/v2{route}", None) for route in ("", "/models", "/models/stats", "/cudasharedmemory/status")),
        *((f"/v2/repository/{route}", "") for route in ("index", "models/demo/load")),
    ]:
        assert guarded.http(path, body, headers | JSON).status == (200 if allowed else 401)
    metadata = [("authorization", value) for value in headers.values()]
    for method, request in [
        ("Predict", grpc_request("demo", X)),
        ("GetModelStatus", {"model_spec": {"name": "demo"}}),
        ("ModelInfer", open_inference.as_message("demo", X)),
        ("ModelMetadata", {"name": "demo"}),
    ]:
        reply = guarded.grpc(method, request, metadata=metadata)
        assert not isinstance(reply, tuple) if allowed else reply[0] == "UNAUTHENTICATED"


def test_only_the_probes_of_the_open_inference_protocol_need_no_token(guarded):
    service = harness.METHODS["ModelInfer"].containing_service
    codes = {
        method.name: guarded.channel.stream_unary(f"/{service.full_name}/{method.name}")
        .future(iter([b""]), harness.PATIENCE)
        .code()
        .name
        for method in service.methods
    }
    assert codes == dict.fromkeys(codes, "UNAUTHENTICATED") | {"ServerLive": "OK", "ServerReady": "OK"}
    assert {guarded.http(path).status for path in ("/v2/health/live", "/v2/health/ready", "/ping")} == {200}


def test_a_grpc_call_without_the_token_is_refused_before_its_message_is_sent(guarded):
    done = threading.Event()
    call = guarded.channel.stream_unary("/tensorflow.serving.PredictionService/Predict")
    assert call.future(iter(done.wait, True), harness.PATIENCE).code().name == "UNAUTHENTICATED"
    done.set()


def test_health_needs_no_token_but_reload_and_reflection_do(guarded):
    assert guarded.http("/healthz").status == guarded.http("/readyz").status == 200
    assert health_pb2_grpc.HealthStub(guarded.channel).Check(health_pb2.HealthCheckRequest()).status == 1
    assert guarded.reload(models.config())[0] == "UNAUTHENTICATED"
    with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        ProtoReflectionDescriptorDatabase(guarded.channel).get_services()


@pytest.mark.parametrize(
    ("digest", "signature"),
    [
        ("0cc175b9c0f1b6a831c399e269772661", "PRDsArlRqSOrqe6IPZk9zEU72Ns="),
        ("cc175b9c0f1b6a831c399e269772661", "/8iXS8vtoUQEp5fqFsCFIOFXgM0="),
    ],
)
def test_the_sdks_signatures_pass_with_and_without_leading_zeros(digest, signature):
    parts = ["POST", digest, BINARY, DATE, "/api/predict/demo"]
    access.check_signature(TOKEN, f"EAS {signature}".encode(), [part.encode() for part in parts])
    access.check_digest(digest.encode(), b"a")


@pytest.mark.parametrize(("hours", "status"), [(0, 200), (14, 200), (-12, 200), (-25, 401), (25, 401)])
def test_a_signed_request_is_good_for_a_day(guarded, hours, status):
    body, date = eas_request(X), formatdate(time.time() + 3600 * hours, usegmt=True)
    assert guarded.http("/api/predict/demo", body, signed(body, date=date)).status == status


@pytest.mark.parametrize("date", ["", "soon", "Mon, 01 Jan 99999999999 00:00:00 GMT"])
def test_a_signed_request_needs_a_date(guarded, date):
    response = guarded.http("/api/predict/demo", b"", signed(b"", date=date))
    assert response.status == 401 and b"Date" in response.data


def test_a_signature_covers_the_token_the_body_the_path_and_the_query(guarded):
    body, path = eas_request(X), "/api/predict/demo/sub?a=1"
    assert guarded.http(path, body, signed(body, path)).status == 200
    assert guarded.http(path, body, signed(body, path) | {"Content-Type": "as/go-may-send"}).status == 200
    assert guarded.http(path, body, signed(body)).status == 401
    assert guarded.http(path, body + body, signed(body, path)).status == 401
    assert guarded.http(path, body, signed(body, path, "wrong")).status == 401


def test_the_log_holds_no_token_and_no_request_data(guarded):
    guarded.rest("demo:predict", {"inputs": {"private-name": "private-value"}}, {"Authorization": TOKEN})
    guarded.http("/private-path", b"x", {"Authorization": "private-guess"})
    assert TOKEN not in guarded.log and "private" not in guarded.log


def test_it_listens_on_loopback_only(guarded):
    for port in (guarded.port, int(guarded.grpc_address.rpartition(":")[2])):
        with pytest.raises(OSError):  # A server on all addresses would answer on this one too.
            socket.create_connection(("127.0.0.2", port), 2)


def test_tls_with_client_certificates_guards_every_protocol(tmp_path):
    (cert, key), (client_cert, client_key) = (
        harness.certificate(tmp_path, name) for name in ("server", "client")
    )
    pem = {"server_key": key, "server_cert": cert, "custom_ca": client_cert}
    config = tmp_path / "ssl.config"
    config.write_text(
        "".join(f"{name}: {json.dumps(file.read_text())}\n" for name, file in pem.items())
        + "client_verify: true"
    )
    identity = tmp_path / "identity.pem"
    identity.write_text(client_key.read_text() + client_cert.read_text())
    with harness.tf_serving(f"--model_base_path={models.plus(2)}", f"--ssl_config_file={config}") as server:
        for url in (
            f"{server.url}/api/predict/default",
            f"{server.url}/v1/models/default",
            f"grpcs://{server.grpc_address}/default",
        ):
            assert unflow.Client(url, ca_file=str(cert), cert_file=str(identity)).predict(X)["y"] == [3]
            for stranger in (
                unflow.Client(url, ca_file=str(cert)),
                unflow.Client(url, cert_file=str(identity)),
                unflow.Client(url.replace("s://", "://")),
            ):
                with pytest.raises(unflow.Error):
                    stranger.predict(X)


def test_which_addresses_are_loopback():
    assert all(
        Settings(host=host).on_loopback for host in ("127.0.0.2", "::1", "::ffff:127.0.0.1", "localhost")
    )
    assert not any(Settings(host=host).on_loopback for host in ("0.0.0.0", "::", "", "192.0.2.1", "ranker"))


@pytest.mark.parametrize(
    ("flags", "token", "allowed"),
    [([], None, False), (["--allow-remote-reload"], None, True), ([], TOKEN, True)],
)
def test_beyond_loopback_a_local_reload_needs_the_token_or_the_flag(tmp_path, flags, token, allowed):
    plugin = tmp_path / "as_if_on_all_addresses.py"
    plugin.write_text("from unflow.serving.settings import Settings\nSettings.on_loopback = False\n")
    with harness.serve(models.plus(1), "--plugin", plugin, *flags, env={"UNFLOW_TOKEN": token}) as server:
        reply = server.reload(models.config(other=models.plus(2)), metadata=[("authorization", TOKEN)])
        assert reply.status.error_code == 0 if allowed else reply[0] == "PERMISSION_DENIED"


NO_CONNECTIONS = """
    import ctypes, os, platform, struct, sys

    # A seccomp filter for all threads: the system call `connect` kills the process.
    connect, seccomp = {"x86_64": (42, 317), "aarch64": (203, 277)}[platform.machine()]
    rules = [(0x20, 0, 0, 0), (0x15, 0, 1, connect), (0x06, 0, 0, 0x80000000), (0x06, 0, 0, 0x7FFF0000)]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    libc = ctypes.CDLL(None)
    assert libc.prctl(38, 1, 0, 0, 0) == 0
    assert libc.syscall(seccomp, 1, 1, struct.pack("HP", len(rules), ctypes.addressof(program))) == 0

    def watch(event, details):
        if event == "import" and details[0] == "onnxruntime":
            print("telemetry is off:", os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)

    sys.addaudithook(watch)
"""


@pytest.mark.skipif(
    sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"), reason="needs seccomp"
)
def test_the_server_makes_no_connection_of_its_own(tmp_path):
    plugin = tmp_path / "no_connections.py"
    plugin.write_text(textwrap.dedent(NO_CONNECTIONS))
    env = {"ORT_DISABLE_TELEMETRY": None, "UNFLOW_MACHINE_CODE": "0"}  # So that ONNX Runtime runs the model.
    with harness.serve("--example", "--plugin", plugin, env=env) as server:
        for url in (f"{server.url}/api/predict/example", f"grpc://{server.grpc_address}/example"):
            assert unflow.Client(url).predict(example.REQUEST)["score"].shape == (3,)
        assert "telemetry is off: 1" in server.log
        attempt = f"import no_connections, socket; socket.socket().connect(('127.0.0.1', {server.port}))"
        assert subprocess.run([sys.executable, "-c", attempt], cwd=tmp_path).returncode == -signal.SIGSYS
    assert server.process.returncode == 0


def test_pages_of_other_sites_cannot_call_a_private_server(server):
    body = {"inputs": 2}
    with harness.serve(models.plus(1), "--name=plus") as private:
        for origin in ("https://example.com", "http://localhost.example.com:8501", "null"):
            assert private.rest("plus:predict", body, {"Origin": origin})[0] == 403
            assert private.http("/api/predict/plus", eas_request(X), {"Origin": origin}).status == 403
            for path in ("/v2/models/plus/infer", "/v2/repository/index", "/invocations"):
                assert private.http(path, "{}", JSON | {"Origin": origin}).status == 403
        for origin in ("http://localhost:3000", "http://127.0.0.1", "https://[::1]:8443"):
            assert private.rest("plus:predict", body, {"Origin": origin}) == (200, {"outputs": 2})
    assert server.rest("plus:predict", body, {"Origin": "https://example.com"}) == (200, {"outputs": 3})
