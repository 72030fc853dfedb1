"""Tests that call the verbs in their own process.

A process gets its adapters when it starts. So another pytest runs such a test, under `softhca run`.
"""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Any

import pytest

from .fabric import Fabric

#: For the inner pytest: the test's file and names, and the file for its outcome, as JSON.
REQUEST_VARIABLE = "PYTEST_SOFTHCA_REQUEST"


def names_of(item: pytest.Item) -> list[str]:
    """Within its file. xdist changes the node id."""
    return [node.name for node in item.listchain()
            if isinstance(node, (pytest.Class, pytest.Item))]


def run_inside(item: pytest.Item, fabric: Fabric, scratch: Path) -> None:
    """Ends as the test has ended there."""
    __tracebackhide__ = True
    config = item.config
    outcomes = scratch / "outcomes"
    outcomes.touch()
    # What the outer pytest writes, or removes at its start, has to be left alone.
    own = [f"--basetemp={scratch / 'tmp'}", "--capture=no", "--no-summary", "--no-header", "-qq"]
    for plugin, option in (("xdist", "-n0"), ("junitxml", "--junitxml="),
                           ("cacheprovider", f"--override-ini=cache_dir={scratch / 'cache'}")):
        if config.pluginmanager.has_plugin(plugin):
            own.append(option)
    given = [str(word) for word in config.invocation_params.args]
    end = given.index("--") if "--" in given else len(given)
    request = json.dumps([str(item.path), names_of(item), str(outcomes)])
    program = fabric.start(sys.executable, "-m", "pytest", *given[:end], *own, *given[end:],
                           env={REQUEST_VARIABLE: request}, cwd=config.invocation_params.dir)
    program.wait(None, timeout=None)
    phases = [json.loads(line) for line in outcomes.read_text().splitlines()]
    if failures := [phase["text"] for phase in phases if phase["outcome"] == "failed"]:
        pytest.fail("\n".join(failures), pytrace=False)
    # 66 stands for findings, which the caller looks for.
    if not phases or phases[-1]["when"] != "teardown" or program.returncode not in (0, 66):
        pytest.fail(f"the test's process exited with {program.returncode}", pytrace=False)
    for phase in phases:
        if phase["expected"] and phase["outcome"] == "skipped":
            pytest.xfail(phase["text"])
        if phase["outcome"] == "skipped":
            pytest.skip(phase["text"])


class InnerRun:
    """The plugin of the inner pytest."""

    def __init__(self) -> None:
        self.path, self.names, self.outcomes = json.loads(os.environ.pop(REQUEST_VARIABLE))

    @pytest.hookimpl(tryfirst=True)  # type: ignore[misc]
    def pytest_collection(self, session: pytest.Session) -> None:
        session.config.args[:] = [self.path]

    @pytest.hookimpl(trylast=True)  # type: ignore[misc]
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if names_of(item) == self.names][:1]

    def pytest_report_teststatus(self, report: Any) -> tuple[str, str, str]:
        """Prints nothing, so that all of the output is the test's."""
        return report.outcome, "", ""

    def pytest_runtest_logreport(self, report: Any) -> None:
        expected = hasattr(report, "wasxfail")
        if report.skipped:
            text = report.wasxfail if expected else report.longrepr[2].removeprefix("Skipped: ")
        else:
            text = report.longreprtext
        with open(self.outcomes, "a") as file:
            print(json.dumps({"when": report.when, "outcome": report.outcome, "text": text,
                              "expected": expected}), file=file)
