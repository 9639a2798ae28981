import json

import pytest

from unflow.cli import main


@pytest.fixture
def command(capsys):
    """Runs `unflow ...`. Gives its exit status, its output (parsed, after --json) and its errors."""

    def run(*arguments):
        capsys.readouterr()
        status = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        return (
            status,
            json.loads(out, parse_constant=pytest.fail) if "--json" in arguments and out else out,
            err,
        )

    return run
