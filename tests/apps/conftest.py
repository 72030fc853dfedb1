"""Whole applications in the default fabric. They use the fixtures of tests/stock."""

import functools
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
sys.path += [str(HERE.parent), str(HERE.parent / "stock")]

from stock.conftest import *  # noqa: E402, F401, F403
from harness import Fabric  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--seeds", metavar="N|FIRST-LAST",
                     help="run each test under --strict, once with each of these seeds")


def pytest_generate_tests(metafunc):
    seeds = metafunc.config.getoption("seeds")
    if seeds and getattr(metafunc.module, "STRICT", "") is not None:
        first, _, last = seeds.rpartition("-")
        metafunc.parametrize("strict_seed", range(int(first or 1), int(last) + 1), indirect=True,
                             ids="seed-{}".format, scope="module")


@pytest.fixture(scope="module", autouse=True)
def strict_seed(request):
    """Makes a module's fabrics strict, less the checks that its STRICT switches off.

    STRICT is None in a module whose programs post no work.
    A finding fails the module also if its program is a server, whose exit status nobody sees.
    """
    if not hasattr(request, "param"):
        yield
        return
    Fabric.explained.clear()
    Fabric.common_options = [f"--strict={getattr(request.module, 'STRICT', '')}",
                             f"--seed={request.param}"]
    yield request.param
    Fabric.common_options = []
    found = [output for output in Fabric.explained if "strict finding" in output]
    assert not found, "\n".join(found)


@pytest.fixture(scope="session")
def build(public_directory):
    """As in `build("c++", "program.cpp", "-lgloo")`, for a source in this folder."""
    @functools.cache
    def run(compiler, source, *options):
        program = public_directory / Path(source).stem
        subprocess.run([compiler, "-O1", HERE / source, "-o", program, *options], check=True)
        program.chmod(0o755)
        return program
    return run
