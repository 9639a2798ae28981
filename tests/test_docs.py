"""Runs the manual's examples as they are written, but for ports, which become free ones on loopback."""

import contextlib
import doctest
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import docs_folder
import pytest
from serving import harness

import unflow.ray
from unflow import example

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
NOT_RUN = {
    r"^pip install": "it would change this environment; .ci/run and .ci/wheel install unflow",
    r"^(pytest|\.ci/)": "it would start these tests again",
    r"^(docker|kubectl) ": "it needs a container engine or a cluster",
    r"^(python )?(benchmarks/|fuzz/|-m fuzz)": "it runs for minutes",
    r"\b(s3|gs|oss)://": "it needs a real bucket",
    r"pyspark": "Spark needs Java and 400 MB; what it relies on, a pickled model, is tested",
}


def blocks_of(page):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S)
    assert {language for language, _ in blocks} <= {"sh", "console", "python", "text"}
    return [block for block in blocks if block[0] != "text"]


def examples_of(page):
    """Each has its language, its code, and what it must print, if the page shows that."""
    for language, text in blocks_of(page):
        if language == "python":
            yield language, text, None
        elif language == "sh":
            yield from (("sh", line, None) for line in text.replace("\\\n", "").splitlines() if line)
        else:
            for command, _, printed in (each.partition("\n") for each in re.split(r"(?m)^\$ ", text)[1:]):
                yield "sh", command, printed


class Reader(contextlib.ExitStack):
    """Follows one page in a folder of its own."""

    def __init__(self, folder, ports):
        super().__init__()
        self.folder, self.ports = folder, {"8000": harness.free_port(), **ports}
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        self.options = {"cwd": folder, "env": harness.environment(PATH=path, no_proxy="*"), "text": True}

    def follow(self, language, code, expected):
        assert set(re.findall(r"://([\w.-]+)", code)) <= {"127.0.0.1"}, f"{code} leaves this machine"
        if re.match(r"(\w+=\S+ )*unflow (tf-)?serv(e|ing) ", code):
            self.serve(code)
        elif "--ray 127.0.0.1:" in code:
            with ray_cluster() as port:
                self.run(language, code.replace(":6379", f":{port}"))
        elif "blocking=True" in code:
            self.enter_context(self.started(language, code, "is ready at"))
        else:
            printed = self.run(language, code)
            if expected is not None:
                assert doctest.OutputChecker().check_output(expected, printed, doctest.ELLIPSIS), printed

    def arguments(self, language, code):
        code = re.sub(r"\b(8000|8500|8501)\b", lambda port: str(self.ports[port[0]]), code)
        return (
            [sys.executable, "-c", code] if language == "python" else ["bash", "-o", "pipefail", "-c", code]
        )

    def run(self, language, code):
        result = subprocess.run(self.arguments(language, code), capture_output=True, **self.options)
        assert result.returncode == 0, f"{code}\n{result.stdout}{result.stderr}"
        assert not (code.startswith("curl") and '"error"' in result.stdout), result.stdout
        return result.stdout

    def serve(self, code):
        """It must start and stop. Of two values for a flag, the later counts."""
        words = shlex.split(
            code.replace("0.0.0.0", "127.0.0.1").replace("=/models", "=models"), comments=True
        )
        flags = ("--port", "--rest_api_port") if "tf-serving" in words else ("--http-port", "--grpc-port")
        words += [f"{flag}={harness.free_port()}" for flag in flags]
        with self.started("sh", shlex.join(words), "REST") as process:
            pass
        assert process.returncode == 0

    @contextlib.contextmanager
    def started(self, language, code, sign):
        log = Path(self.folder, "server.log")
        with log.open("w") as output:
            process = subprocess.Popen(
                self.arguments(language, code), stdout=output, stderr=output, **self.options
            )
        try:
            harness.until(lambda: sign in log.read_text() or process.poll() is not None)
            assert process.poll() is None, f"{code}\n{log.read_text()}"
            yield process
        finally:
            process.send_signal(signal.SIGTERM)
            process.wait(harness.PATIENCE)


@contextlib.contextmanager
def ray_cluster():
    import ray

    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        unflow.ray.init(num_cpus=1, object_store_memory=100 << 20, _temp_dir=folder, log_to_driver=False)
        try:
            yield ray.get_runtime_context().gcs_address.removeprefix("127.0.0.1:")
        finally:
            ray.shutdown()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    docs_folder.fill(folder := tmp_path_factory.mktemp("manual"))
    return folder


@pytest.fixture(scope="module")
def ports(files):
    """Of the server that clients in the examples call."""
    configs = (f'config {{ name: "{name}" base_path: "{example.PATH}" }}' for name in ("example", "ranker"))
    (files / "clients.config").write_text(f"model_config_list {{ {' '.join(configs)} }}")
    with harness.serve("--config", files / "clients.config") as server:
        yield {"8501": server.port, "8500": server.grpc_address.rpartition(":")[2]}


def name_of(page):
    return page.name


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)], ids=name_of)
def test_the_examples_run(page, files, ports, tmp_path):
    shutil.copytree(files, tmp_path, symlinks=True, dirs_exist_ok=True)
    with Reader(tmp_path, ports) as reader:
        for language, code, expected in examples_of(page):
            if code.startswith("@"):  # An excerpt, which would register itself twice. Its own tests run it.
                assert any(code in file.read_text() for file in ROOT.glob("src/**/*.py")), code
            elif not any(re.search(pattern, code) for pattern in NOT_RUN):
                reader.follow(language, code, expected)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / target if target else page).read_text()
        headings = re.findall(r"(?m)^#+ (.*)", text)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings)]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text().partition("## Manual")[2]
    assert [
        page.name for page in PAGES if page.name not in (*re.findall(r"[\w-]+\.md", readme), "README.md")
    ] == []
