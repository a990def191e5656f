from typing import NamedTuple

import pytest

from ngm_onnx.cli import main


class Run(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capfd):
    """Runs the command line in this process."""

    def run(*arguments):
        capfd.readouterr()
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
        return Run(code, *capfd.readouterr())

    return run
