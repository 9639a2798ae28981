"""Compile unflow's kernels ahead of time, as when building an image.

With UNFLOW_KERNELS=FOLDER, any model then starts without compiling them. The folder is only read, and also
serves other processors of this architecture.
"""

import argparse
from pathlib import Path

from unflow.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", type=options.filled)


def run(arguments: argparse.Namespace) -> None:
    from unflow.tools import precompiling

    precompiling.precompile(Path(arguments.folder), precompiling.modules_with_kernels())
