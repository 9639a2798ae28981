import os
import sys

import pytest
from hypothesis import HealthCheck, settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# No cloud client may look for a real metadata server.
os.environ["AWS_EC2_METADATA_DISABLED"] = os.environ["NO_GCE_CHECK"] = "true"
# TensorFlow turns oneDNN on for some processors only, and its kernels differ at the edges.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"
# A channel that an earlier test left open would start gRPC's threads in each forked child.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
# A server takes several times as long to start with a worker for each core.
os.environ["UNFLOW_WORKERS"] = "1"
os.environ["UNFLOW_DEVICE"], os.environ["UNFLOW_XLA_CACHE"] = "cpu", "0"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

_common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=8, derandomize=True, **_common)
settings.register_profile("thorough", max_examples=150, **_common)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


_compared = set()
"""The rules and passes that the workers of pytest-xdist have compared with what they replaced."""


def pytest_addoption(parser):
    parser.addoption("--every-rewrite", action="store_true", help="fail if no test fires some rule or pass")


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    _compared.update(getattr(node, "workeroutput", {}).get("compared", ()))


def pytest_sessionfinish(session):
    config = session.config
    _compared.update(getattr(sys.modules.get("rewrite_checker"), "COMPARED", ()))
    if hasattr(config, "workeroutput"):
        config.workeroutput["compared"] = sorted(_compared)
    elif config.getoption("--every-rewrite"):
        from unflow.compiler.pipeline import NAMES

        if missing := [name for name in NAMES if name not in _compared]:
            config.get_terminal_writer().line(
                f"\nNo test fires these rewrites: {', '.join(missing)}", red=True
            )
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


@pytest.fixture(params=["frames", "functions"])
def control_flow(request):
    from oracle import building_frames  # It imports TensorFlow, which must see the settings above.

    with building_frames(request.param == "frames"):
        yield
