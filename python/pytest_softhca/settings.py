"""What a test asks of its fabric: its `softhca` markers, and pytest's own options."""

from __future__ import annotations

import dataclasses
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest

from .fabric import SofthcaError


@dataclasses.dataclass
class Settings:
    """The keywords of the marker."""

    adapters: str | Sequence[str] = ()
    hosts: int | None = None
    #: True, or the value of --strict.
    strict: bool | str | Sequence[str] = False
    seed: int | None = None
    faults: str | Sequence[str] = ()
    config: str | Path | None = None
    suppressions: str | Path | None = None
    options: str | Sequence[str] = ()
    #: Whether the test's own process is in the fabric. None: if it seems to need that.
    inside: bool | None = None
    fail_on_findings: bool = True

    def run_options(self, root: Path) -> list[str]:
        """For `softhca run`. Relative paths start at `root`."""
        words = [f"--adapter={adapter}" for adapter in listed(self.adapters)]
        words += [f"--fault={fault}" for fault in listed(self.faults)]
        if self.strict:
            checks = [] if self.strict is True else listed(self.strict)
            words.append("--strict=" + ",".join(checks))
        for name, number in (("hosts", self.hosts), ("seed", self.seed)):
            if number is not None:
                words.append(f"--{name}={number}")
        for name, path in (("config", self.config), ("suppressions", self.suppressions)):
            if path:
                words.append(f"--{name}={root / path}")
        return words + listed(self.options)


def listed(value: object) -> list[str]:
    return [str(each) for each in (value if isinstance(value, (list, tuple)) else [value])]


def keywords_of(item: pytest.Item) -> dict[str, Any]:
    """A function's marker overrides its class's, and that its module's."""
    keywords: dict[str, Any] = {}
    for marker in item.iter_markers("softhca"):
        adapters = {"adapters": marker.args} if marker.args else {}
        keywords = adapters | dict(marker.kwargs) | keywords
    return keywords


def settings_of(item: pytest.Item) -> Settings:
    __tracebackhide__ = True
    keywords = keywords_of(item)
    known = [field.name for field in dataclasses.fields(Settings)]
    if unknown := sorted(keywords.keys() - known):
        raise SofthcaError(
            f"the softhca marker has no keyword {unknown[0]!r}; it has {', '.join(known)}")
    config = item.config
    defaults = {"strict": config.getoption("softhca_strict"),
                "suppressions": config.getini("softhca_suppressions")}
    # The option is how a failure is repeated, so it has the last word.
    seed = config.getoption("softhca_seed")
    return Settings(**defaults | keywords | ({} if seed is None else {"seed": seed}))


def find_softhca(config: pytest.Config) -> str:
    __tracebackhide__ = True
    name, start = config.getoption("softhca_program"), config.invocation_params.dir
    if not name:
        name, start = config.getini("softhca_program"), config.rootpath
    found: str | None = shutil.which(str(start / name) if os.sep in name else name)
    if found is None:
        raise SofthcaError(f"cannot find the program {name!r}: install softhca, or give its path "
                           "with --softhca-program")
    return os.path.abspath(found)
