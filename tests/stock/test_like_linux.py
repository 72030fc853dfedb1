"""What Linux refuses only for want of a privilege, or on some machines; and send-only joins."""

import errno
import os

import pytest
from harness import wait_until
from subnets import records_of

FINDINGS = 66


@pytest.fixture(scope="module")
def program(compile_c):
    return compile_c("cc", "strict/obstacles.c", "-O0", "-libverbs")


@pytest.mark.parametrize("case, check, error, words", [
    ("sets_controlled_qkey", "privilege", errno.EPERM, "a Q_Key with its top bit set"),
    ("makes_raw_qp", "privilege", errno.EPERM, "a raw packet QP or a flow rule"),
    ("registers_file", "machine", errno.EFAULT, "a shared mapping of a file on disk"),
    ("exceeds_active_mtu", "machine", 0, "its path_mtu is above its port's active MTU"),
])
def test_an_obstacle_is_a_note_and_in_strict_mode_a_finding(make_fabric, program, case, check,
                                                            error, words):
    if case == "registers_file" and os.major(os.stat("/tmp").st_dev) == 0:
        pytest.skip("/tmp is not on a disk")
    usual = make_fabric("mlx4,ports=eth")
    output = usual.run(program, case, "wrong")
    if "the interface is wide" in output:
        pytest.skip("no MTU is too large for this machine's interface")
    assert set(output.split()) == {"errno=0"}
    assert usual.command("log").count(words) == 1

    strict = make_fabric("mlx4,ports=eth", options=["--strict"])
    assert set(strict.run(program, case, "right").split()) == {"errno=0"}
    output = strict.run(program, case, "wrong", status=FINDINGS)
    for fact in (f"strict finding [{check}]", words, f"errno={error}\n"):
        assert fact in output


def test_a_send_only_join_is_no_full_membership(make_fabric):
    fabric = make_fabric("mlx4,ports=ib")

    def join_states():
        return [record["JoinState"] for record in
                records_of(fabric.run("saquery", "MCMR", "--gid", "fe80::2:c903:50:101"))]
    sender = fabric.start("stdbuf", "-oL", "mckey", "-o", "-m", "239.1.2.3")
    sender.wait_for_output("mlid 0xc001")
    assert join_states() == ["0x8"]
    member = fabric.start("stdbuf", "-oL", "mckey", "-m", "239.1.2.3")
    member.wait_for_output("mlid 0xc001")
    assert join_states() == ["0x9"]
    member.kill()
    wait_until(lambda: join_states() == ["0x8"], "the full member's leaving")
    sender.kill()
    wait_until(lambda: not join_states(), "the sender's leaving")
