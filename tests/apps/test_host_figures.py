"""What hosts cost. `tools/test-apps -s -k figures` prints the figures of the docs."""

import os
import re
import time
from pathlib import Path

import pytest
from users import process_fields

STRICT = None


@pytest.mark.parametrize("hosts, adapters, most_seconds",
                         [(16, [], 1), (250, ["mlx4,ports=eth"], 15)])
def test_hosts_start_quickly_and_idle_in_little_memory(make_cluster, hosts, adapters, most_seconds):
    """The bound is on processor time, which other jobs on the machine do not stretch."""
    begun = time.monotonic()
    cluster = make_cluster(hosts, *adapters)
    elapsed = time.monotonic() - begun
    daemon = cluster.status()["daemon_pid"]
    seconds = sum(map(int, process_fields(daemon)[11:15])) / os.sysconf("SC_CLK_TCK")
    memory = Path(f"/proc/{daemon}/status").read_text()
    resident = sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", memory)))
    print(f"\n{hosts} hosts: {elapsed:.2f} s, {seconds:.2f} s of processor time, "
          f"{resident // hosts} KiB of the daemon's memory each")
    assert cluster.run("ssh", f"host{hosts}", "hostname") == f"host{hosts}\n"
    assert seconds < most_seconds
    assert resident / hosts < 2048
