"""The `unflow` command.

Each command is a module with a docstring, `add_arguments(parser)` and `run(arguments)`. It imports
whatever is heavy inside `run`, so that `--help` is quick.
"""

import argparse
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from unflow._process.memory import limit_memory
from unflow._process.terminal import shown, shown_lines
from unflow.cli import checkpoint, export, inspect, precompile, predict, profile, serve, tf_serving, verify
from unflow.errors import Error

_COMMANDS: dict[str, Any] = {
    "predict": predict,
    "serve": serve,
    "tf-serving": tf_serving,
    "export": export,
    "inspect": inspect,
    "checkpoint": checkpoint,
    "profile": profile,
    "verify": verify,
    "precompile": precompile,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {shown(message)} (see {self.prog} --help)\n")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"unflow {version('unflow')}")
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="unflow", description="Run and serve TensorFlow models without TensorFlow.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        summary = module.__doc__.partition("\n")[0]
        module.add_arguments(
            commands.add_parser(name, help=summary, description=module.__doc__, allow_abbrev=False)
        )
    arguments, unknown = parser.parse_known_args(argv)
    if unknown and "unknown" not in arguments:
        commands.choices[arguments.command].error(f"unknown arguments: {' '.join(unknown)}")
    arguments.unknown = unknown
    # Only for a process that is the command. TensorFlow's and Ray's processes would inherit the limit.
    if argv is None and not (vars(arguments).get("python") or vars(arguments).get("ray")):
        limit_memory()
    try:
        _COMMANDS[arguments.command].run(arguments)
    except (Error, OSError, MemoryError) as error:
        print(f"unflow: {shown_lines(error) or 'out of memory'}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
