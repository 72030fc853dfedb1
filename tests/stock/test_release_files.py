"""A fabric file and a capture of release 0.1.0 still open, and still mean the same."""

import shutil
from pathlib import Path

from harness import free_port
from test_capture import dissect

RELEASE = Path(__file__).parent / "release-0.1.0"


def kinds_of_packet(file):
    """Not their numbers, which depend on timing."""
    return set(dissect(file, "frame.interface_name", "frame.protocols", "frame.len",
                       "infiniband.bth.opcode", "frame.comment"))


def test_its_fabric_file_gives_the_same_devices_cables_and_packets(fabric):
    for name in ("fabric.toml", "programs.sh"):
        Path(shutil.copy(RELEASE / name, fabric.home)).chmod(0o644)
    fabric.command("run", "--fabric=old", "--config=fabric.toml", "--",
                   "sh", "-c", f"sh programs.sh {free_port()} > output.txt")
    fabric.command("down", "--fabric=old")
    assert (fabric.home / "output.txt").read_text() == (RELEASE / "output.txt").read_text()
    released = kinds_of_packet(RELEASE / "packets.pcapng")
    assert {"mthca1:1", "mlx4_0:2"} <= {interface for interface, *_ in released}
    assert kinds_of_packet(fabric.home / "packets.pcapng") == released
