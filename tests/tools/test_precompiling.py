import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import unflow
from unflow.tools import precompiling

SOURCE = """
import numpy as np
from unflow.kernels.jit import kernel

@kernel
def scale(x: int) -> int:
    return 2 * x

TOO_LARGE_TO_EMBED = np.arange(1 << 20)

@kernel
def look_up(x: int) -> int:
    return TOO_LARGE_TO_EMBED[x]
"""
HASWELL = "+avx,+avx2,+bmi,+bmi2,+cx16,+f16c,+fma,+lzcnt,+movbe,+popcnt,+sse4.2"
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it names x86 processors")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    (folder / "scaling.py").write_text(SOURCE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        precompiling.precompile(folder / "kernels", ["scaling"])
    return folder


@pytest.fixture
def image(built, tmp_path):
    """A copy in another place."""
    return shutil.copytree(built, tmp_path / "image", ignore=shutil.ignore_patterns("__pycache__"))


def run(image, **processor):
    """The kernel's answer for 21, and whether it had to be compiled."""
    env = os.environ | processor | {"UNFLOW_KERNELS": "kernels", "NUMBA_CACHE_DIR": "cache"}
    code = "import scaling; print(scaling.scale(21))"
    answer = subprocess.check_output([sys.executable, "-c", code], cwd=image, env=env)
    return int(answer), any(image.rglob("*.nbc"))


def test_a_precompiled_kernel_is_not_compiled_again(image):
    assert run(image) == (42, False)


@on_x86
def test_a_processor_takes_only_code_that_it_can_run(image):
    for file in image.glob("kernels/x86-64-v4/*"):
        file.write_bytes(b"")
    assert run(image, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES=HASWELL) == (42, False)
    assert run(image, NUMBA_CPU_NAME="nehalem", NUMBA_CPU_FEATURES="+sse4.2") == (42, True)


def test_code_that_holds_an_address_is_left_out(built):
    assert {file.name.split(".")[1] for file in built.glob("kernels/*/*")} == {"scale"}


def test_the_code_of_an_earlier_source_is_not_used(image):
    (image / "scaling.py").write_text(SOURCE.replace("2 * x", "3 * x"))
    assert run(image) == (63, True)


def test_a_damaged_file_is_passed_over(image):
    for file in image.glob("kernels/*/*"):
        file.write_bytes(file.read_bytes()[:-100])
    assert run(image) == (42, True)


def test_every_kernel_is_found_and_has_a_file_of_its_own():
    code = """
import importlib, pkgutil, unflow
from unflow.kernels import jit
from unflow.tools import precompiling
for name in precompiling.modules_with_kernels():
    importlib.import_module(name)
found = len({kernel.file_name for kernel in jit.KERNELS})
for package in map(importlib.import_module, ["unflow.kernels", "unflow.ops", "unflow.wire"]):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
print(found, len(jit.KERNELS))
"""
    found, existing = map(int, subprocess.check_output([sys.executable, "-c", code]).split())
    decorated = sum(
        file.read_text().count("kernel\ndef ") for file in Path(unflow.__file__).parent.rglob("*.py")
    )
    assert found == existing >= decorated
