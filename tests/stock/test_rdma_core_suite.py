"""rdma-core's own tests, as Debian ships them, with the list of those that pass pinned.

A configuration's list is rdma_core_suite/NAME.txt. A run with SOFTHCA_PIN=1 writes it anew. The
lists are of release 44. Of a later one, those that it still has must not be skipped.
"""

import gzip
import json
import os
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from harness import version_of
from isolation import isolated_fabric

DEBIAN_COPY = Path("/usr/share/doc/rdma-core/tests")
PINNED = Path(__file__).with_name("rdma_core_suite")
IS_44 = version_of("python3-pyverbs") < (45, 0)


@dataclass
class Configuration:
    name: str
    adapter: str
    #: The tests that are not run, each with the reason.
    excluded: dict = field(default_factory=dict)
    #: As in test_efa*.py.
    vendor: str = "none"


CONFIGURATIONS = [
    Configuration("mlx4", "mlx4", {
        "test_rdmacm.CMTestCase.test_rdmacm_async_udp_traffic":
            "it answers through port 1, wherever the IP address is, and here that is port 2"}),
    Configuration("mlx4-ethernet", "mlx4,ports=eth"),
    Configuration("mlx5", "mlx5", vendor="mlx5"),
    Configuration("mlx5-ethernet", "mlx5,ports=eth", vendor="mlx5", excluded={} if IS_44 else {
        "test_mlx5_dr.Mlx5DrTest.test_flow_meter":
            "release 56 fails on an adapter that has no meters, where others skip"}),
    Configuration("mthca", "mthca"),
    Configuration("rxe", "rxe"),
    Configuration("efa", "efa", vendor="efa"),
    Configuration("qedr", "qedr", {
        "test_rdmacm.CMTestCase.test_rdmacm_async_udp_traffic": "a FastLinQ has no UD QPs"}),
]


@pytest.fixture(scope="session")
def suite(public_directory):
    """Unpacked, with the runner beside it."""
    assert DEBIAN_COPY.is_dir(), "install python3-pyverbs, and let dpkg keep /usr/share/doc"
    folder = public_directory / "rdma-core-suite/tests"
    folder.mkdir(parents=True)
    for file in DEBIAN_COPY.glob("*.py"):
        shutil.copy(file, folder)
    for file in DEBIAN_COPY.glob("*.py.gz"):
        (folder / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
    shutil.copy(PINNED / "runner.py", folder.parent)
    subprocess.run(["chmod", "-R", "a+rX", folder.parent], check=True)
    return folder


@pytest.mark.parametrize("configuration", CONFIGURATIONS, ids=lambda each: each.name)
def test_none_fails_and_the_pinned_ones_pass(configuration, suite, installed_softhca, rdma_core):
    # The suite reads the machine's addresses, and tries raw packet QPs only as root.
    with isolated_fabric(installed_softhca, rdma_core, configuration.adapter) as fabric:
        report = fabric.home / "report.json"
        output = fabric.run("/usr/bin/python3", suite.with_name("runner.py"), suite, report,
                            configuration.vendor, *configuration.excluded, timeout=600)
        outcomes = json.loads(report.read_text())
        traffic = fabric.traffic()

    def those(wanted):
        return {name: text for name, (outcome, text) in outcomes.items() if outcome == wanted}

    failures = "".join(f"\n{name}\n{trace}" for name, trace in those("failed").items())
    assert not failures, f"{output}\n{failures}"
    assert those("excluded").keys() == configuration.excluded.keys()
    assert traffic.received_bytes > 0
    pinned = PINNED / f"{configuration.name}.txt"
    if os.environ.get("SOFTHCA_PIN") == "1":
        pinned.write_text("".join(f"{name}\n" for name in sorted(those("passed"))))
    expected = set(pinned.read_text().split())
    assert {name: why for name, why in those("skipped").items() if name in expected} == {}
    if IS_44:
        assert those("passed").keys() == expected
