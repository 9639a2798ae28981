"""What Windows lacks is taken away, since the tests run on Linux only."""

import subprocess
import sys

SCRIPT = """
import os, signal, sys

# Libraries choose by the platform's name, which stays, so they load first.
import grpc, numba, onnxruntime, pyarrow, subprocess, tqdm, urllib3

for name in "fcntl grp pwd pty resource termios uvloop".split():
    sys.modules[name] = None
absent = "fchmod fork getuid killpg mkfifo pread preadv pwrite readv sched_getaffinity sysconf uname"
for name in [*absent.split(), "O_CLOEXEC", "O_DIRECTORY", "O_NOFOLLOW", "O_NONBLOCK", "posix_fadvise"]:
    vars(os).pop(name, None)
for name in "SIGALRM SIGHUP SIGKILL SIGPIPE".split():
    delattr(signal, name)

import unflow
from unflow import example
from unflow.cli import main

for url in ("http://127.0.0.1:1/v1/models/a", "http://127.0.0.1:1/api/predict/a", "grpc://127.0.0.1:1/a"):
    unflow.Client(url).close()
with open("rows.csv", "w") as rows:
    rows.write("city,interests,category,price\\nlima,tea,tea,1\\n")
for command in (
    ["inspect", "--example", "--plan"],
    ["profile", "--example", "--runs", "1", "--html", "page.html"],
    ["checkpoint", "convert", example.PATH, "copy.ckpt"],
    ["checkpoint", "diff", example.PATH, "copy.ckpt"],
    ["predict", example.PATH, "rows.csv", "-o", "scores.parquet"],
):
    assert main(command) == 0, command
"""


def test_all_but_the_server_runs_without_posix(tmp_path):
    result = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
