"""QEMU moves a running guest to another QEMU."""

import random

import pytest
from harness import wait_until

# QEMU reads a control message after it has posted its buffer again.
STRICT = "no-poison"
ADDRESS, SIZE = 16 << 20, 8 << 20
QEMU = ["qemu-system-x86_64", "-accel", "tcg", "-m", 64, "-nodefaults", "-display", "none",
        "-monitor", "stdio"]


def tell(qemu, line):
    qemu.process.stdin.write(f"{line}\n".encode())
    qemu.process.stdin.flush()


@pytest.mark.parametrize("pin_all", ["off", "on"])
def test_the_guests_memory_arrives(default_fabric, pin_all):
    fabric, content = default_fabric, random.Random(1).randbytes(SIZE)
    (fabric.home / "before").write_bytes(content)
    target = fabric.start(*QEMU, "-incoming", "rdma:127.0.0.1:4444")
    source = fabric.start(*QEMU, "-device", f"loader,file=before,addr={ADDRESS},force-raw=on")
    target.wait_for_output("(qemu)")
    tell(source, f"migrate_set_capability rdma-pin-all {pin_all}")
    tell(source, "migrate rdma:127.0.0.1:4444")
    tell(source, "info migrate")
    source.wait_for_output("Migration status: ")
    assert "Migration status: completed" in source.output, source

    def runs():
        tell(target, "info status")
        return "VM status: running" in target.output
    wait_until(runs, "the guest ran again")
    tell(target, f'pmemsave {ADDRESS} {SIZE} "after"')
    for qemu in source, target:
        tell(qemu, "quit")
        qemu.finish()
    assert (fabric.home / "after").read_bytes() == content
    assert fabric.traffic(device="mlx4_1").received_bytes >= SIZE
