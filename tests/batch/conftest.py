import json
from pathlib import Path

import pytest

from unflow.cli import main


class Command:
    """`unflow predict`, in an empty folder."""

    def __init__(self, capsys):
        self.capsys = capsys

    def __call__(self, *arguments):
        """The columns of what it prints."""
        status, (printed, self.said) = main(["predict", *map(str, arguments)]), self.capsys.readouterr()
        assert status == 0, self.said
        rows = [json.loads(line) for line in printed.split("\n")[:-1]]
        return {name: [row[name] for row in rows] for name in (rows[0] if rows else ())}

    def fails(self, *arguments):
        assert main(["predict", *map(str, arguments)]) == 1
        return self.capsys.readouterr().err

    @staticmethod
    def file(name, content):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name


@pytest.fixture
def predict(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return Command(capsys)
