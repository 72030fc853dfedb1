"""The `softhca` fixture and marker, and the hooks that let findings fail a test."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import sys
import tempfile
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from .fabric import VARIABLES, Fabric, Json, NewFabric, SofthcaError
from .inside import REQUEST_VARIABLE, InnerRun, run_inside
from .settings import find_softhca, keywords_of, settings_of

INNER_RUN = "softhca-inner-run"
#: Of each program, in the report of a test that has failed.
MOST_OUTPUT = 20_000


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("softhca")
    group.addoption("--softhca-program", metavar="PATH", help="softhca itself (default: in PATH)")
    group.addoption("--softhca-strict", action="store_true",
                    help="strict mode for each test whose marker does not say otherwise")
    group.addoption("--softhca-seed", metavar="N", type=int, help="the seed of every fabric")
    group.addoption("--softhca-output", metavar="DIRECTORY",
                    help="keep each test's report and trace there")
    parser.addini("softhca_program", "the path of softhca", default="softhca")
    parser.addini("softhca_suppressions", "a suppressions file for strict mode")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "softhca(adapters, hosts, strict, seed, faults, config, suppressions, options, "
        "inside, fail_on_findings): the fabric that the test gets")
    if REQUEST_VARIABLE in os.environ:
        config.pluginmanager.register(InnerRun(), INNER_RUN)


def text_of(message: Json) -> str:
    return "\n  ".join([f"{message['process']}[{message['pid']}]: {message['headline']}",
                        *message["details"]])


class FabricOfTest:
    """One test's fabric, from its set-up to its teardown."""

    def __init__(self, item: pytest.Item) -> None:
        __tracebackhide__ = True
        self.settings = settings_of(item)
        self._told: set[str] = set()
        self._cleanup = contextlib.ExitStack()
        self.scratch = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))
        options = self.settings.run_options(item.config.rootpath)
        report = self.scratch / "report.json"
        if output := item.config.getoption("softhca_output"):
            directory = item.config.invocation_params.dir / output
            directory.mkdir(parents=True, exist_ok=True)
            digest = hashlib.sha256(ascii(item.nodeid).encode()).hexdigest()[:8]
            stem = re.sub(r"[^A-Za-z0-9_.]+", "-", item.name)[:100].strip("-") + "-" + digest
            report = directory / f"{stem}.report.json"
            options.append(f"--trace={directory / stem}.trace.json")
        with self._cleanup:
            self.fabric = NewFabric(find_softhca(item.config), options, report)
            self._cleanup = self._cleanup.pop_all()
        item.stash[FABRIC] = self

    def check(self, findings: list[Json]) -> None:
        """Fails the test for those that it has not yet failed for."""
        __tracebackhide__ = True
        new = [text for text in map(text_of, findings) if text not in self._told]
        self._told.update(new)
        if new and self.settings.fail_on_findings:
            pytest.fail("\n".join(new), pytrace=False)

    def check_so_far(self) -> None:
        __tracebackhide__ = True
        # A test may end its fabric.
        with contextlib.suppress(SofthcaError):
            self.check(self.fabric.findings())

    def describe(self) -> str:
        """For a test that has failed."""
        parts = [f"$ {' '.join(program.command)}\n{program.output[-MOST_OUTPUT:]}"
                 for program in self.fabric.programs]
        with contextlib.suppress(SofthcaError):
            self._told.update(map(text_of, self.fabric.findings()))
            parts.append(f"to repeat its faults and strict mode: --softhca-seed={self.fabric.seed}")
        return "\n".join(parts)

    def close(self) -> None:
        __tracebackhide__ = True
        with self._cleanup:
            report = self.fabric.finish()
        self.check(report["findings"])


FABRIC = pytest.StashKey[FabricOfTest]()


@pytest.fixture
def softhca(request: pytest.FixtureRequest) -> Iterator[Fabric]:
    """A fresh fabric, as the test's `softhca` marker describes it."""
    __tracebackhide__ = True
    if request.config.pluginmanager.has_plugin(INNER_RUN):
        variables = {name: os.environ[name] for name in VARIABLES if name in os.environ}
        with contextlib.closing(Fabric(find_softhca(request.config), variables)) as fabric:
            yield fabric
    else:
        with contextlib.closing(FabricOfTest(request.node)) as made:
            yield made.fabric


class InsideTest(pytest.Item):
    """Stands for a test that another pytest runs, with all its fixtures."""

    def __init__(self, *, original: pytest.Item, **arguments: Any) -> None:
        super().__init__(name=original.name, nodeid=original.nodeid, **arguments)
        self.original = original
        self.own_markers = [marker for marker in original.own_markers
                            if marker.name not in ("skip", "skipif", "xfail")]

    def reportinfo(self) -> tuple[os.PathLike[str] | str, int | None, str]:
        return self.original.reportinfo()

    def setup(self) -> None:
        try:
            self.addfinalizer(FabricOfTest(self).close)
        except SofthcaError as error:
            # Only a function's traceback is cut, and this one would show all of pytest.
            raise pytest.fail.Exception(str(error), pytrace=False) from None

    def runtest(self) -> None:
        made = self.stash[FABRIC]
        run_inside(self.original, made.fabric, made.scratch)


@functools.cache
def mentions_pyverbs(path: Path) -> bool:
    return b"pyverbs" in path.read_bytes()


def runs_inside(item: pytest.Item) -> bool:
    if (asked := keywords_of(item).get("inside")) is not None:
        return bool(asked)
    if "softhca" in getattr(item, "fixturenames", ()):
        return "pyverbs" in sys.modules or mentions_pyverbs(item.path)
    # Without the fixture, it has no other way to use its fabric.
    return item.get_closest_marker("softhca") is not None


@pytest.hookimpl(trylast=True)  # type: ignore[misc]
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.pluginmanager.has_plugin(INNER_RUN):
        return
    for index, item in enumerate(items):
        if item.parent is not None and runs_inside(item):
            items[index] = InsideTest.from_parent(item.parent, original=item)


@pytest.hookimpl(trylast=True)  # type: ignore[misc]
def pytest_runtest_call(item: pytest.Item) -> None:
    """It comes after the test itself, and only if that has passed."""
    __tracebackhide__ = True
    if FABRIC in item.stash:
        item.stash[FABRIC].check_so_far()


@pytest.hookimpl(hookwrapper=True)  # type: ignore[misc]
def pytest_runtest_makereport(item: pytest.Item, call: Any) -> Generator[None, Any, None]:
    report = (yield).get_result()
    if call.when == "call" and call.excinfo is not None and FABRIC in item.stash:
        report.sections.append(("softhca", item.stash[FABRIC].describe()))
