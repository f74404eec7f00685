from typing import NamedTuple

import pytest

from tastore._cli import main


class Command:
    """Runs the command in this process, in the test's own folder."""

    class Result(NamedTuple):
        status: int
        out: str
        err: str

    def __init__(self, capfd):
        self._capfd = capfd

    def run(self, *arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        return self.Result(status, *self._capfd.readouterr())

    def __call__(self, *arguments):
        """Expect success, with nothing on stderr, and return the output."""
        result = self.run(*arguments)
        assert (result.status, result.err) == (0, "")
        return result.out

    def fails(self, *arguments, status=2):
        """Expect one line on stderr, and return it."""
        result = self.run(*arguments)
        assert (result.status, result.out) == (status, ""), result.err
        (line,) = result.err.splitlines()
        assert line.startswith("tastore: error: ")
        return line


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Command(capfd)
