"""Whole applications in the default fabric. They use the fixtures of tests/stock."""

import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
sys.path += [str(HERE.parent), str(HERE.parent / "stock")]

from stock.conftest import *  # noqa: E402, F401, F403


@pytest.fixture(scope="session")
def build(public_directory):
    """As in `build("c++", "program.cpp", "-lgloo")`, for a source in this folder."""
    def run(compiler, source, *options):
        program = public_directory / Path(source).stem
        subprocess.run([compiler, "-O1", HERE / source, "-o", program, *options], check=True)
        program.chmod(0o755)
        return program
    return run
