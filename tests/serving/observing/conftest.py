import http.server
import json
import threading

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from serving import harness, models


class Collector(http.server.ThreadingHTTPServer):
    """Takes spans by OTLP over HTTP, on loopback."""

    def __init__(self):
        self.received = received = []

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                received.append((self.path, self.rfile.read(int(self.headers["content-length"]))))
                self.send_response(200)
                self.send_header("content-length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def batches(self):
        assert {path for path, _ in self.received} <= {"/v1/traces"}
        return [
            each
            for _, body in self.received
            for each in ExportTraceServiceRequest.FromString(body).resource_spans
        ]

    def spans(self, trace_id):
        spans = [span for batch in self.batches() for scope in batch.scope_spans for span in scope.spans]
        return [span for span in spans if span.trace_id.hex() == trace_id]


@pytest.fixture(scope="session")
def watched(tmp_path_factory):
    """A server with two workers and with every log on."""
    folder = tmp_path_factory.mktemp("watched")
    for version in (1, 2):
        models.install(models.plus(version), folder / "plus" / str(version))

    def logged(name, rate=1):
        return models.logging_config(folder / "logs" / name, rate)

    listed = {
        "toolbox": (models.toolbox(), logged("toolbox")),
        "strings": (models.many_strings(), logged("strings")),
        "platforms": (models.plus(1), logged("platforms")),
        "frozen": (models.frozen(), logged("frozen")),
        "echo": (models.echo(), logged("echo")),
        "plus": (folder / "plus", "model_version_policy { all {} }"),
        "canary": (folder / "plus", "model_version_policy { all {} } " + logged("both")),
    }
    (folder / "models.config").write_text(models.config(**listed))
    flags = [
        "--workers=2",
        "--no-self-check",
        f"--access-log={folder}/access",
        f"--prediction-log-dir={folder}/open",
    ]
    with Collector() as collector:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}/",
            "OTEL_BSP_SCHEDULE_DELAY": 20,
            "OTEL_RESOURCE_ATTRIBUTES": "team=ranking",
            "UNFLOW_WORKER": "a-secret",
            "no_proxy": "*",
        }
        with harness.serve("--config", folder / "models.config", *flags, env=env) as server:

            def lines(request_id, count):
                """The access log's records of a request, once they are there."""

                def find():
                    texts = (folder / "access").read_text().split("\n")[:-1]
                    found = [each for each in map(json.loads, texts) if each["request_id"] == request_id]
                    assert len(found) <= count
                    return len(found) == count and found

                return harness.until(find)

            server.folder, server.listed, server.collector = folder, listed, collector
            server.lines, server.line = lines, lambda request_id: lines(request_id, 1)[0]
            yield server
            assert "unexpected" not in server.log
        collector.shutdown()
