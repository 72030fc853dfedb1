"""Failures whose obvious explanation would be false."""

import re

import pytest
from isolation import isolated_fabric


@pytest.fixture(scope="module")
def program(compile_c):
    return compile_c("cc", "strict/misleading.c", "-libverbs")


@pytest.fixture
def isolated(installed_softhca, rdma_core, request):
    with isolated_fabric(installed_softhca, rdma_core, *request.param) as fabric:
        yield fabric


def test_receives_that_reset_has_discarded(fabric, program):
    output = fabric.run(program, "loses_receives_in_reset", "wrong")
    assert "its move to RESET discarded 9 receives; since then 0 posted" in output


@pytest.mark.parametrize("isolated", [["mlx4,ports=eth", "rxe"]], indirect=True)
def test_roce_v1_to_a_port_that_has_only_v2(isolated, program):
    output = isolated.run(program, "speaks_v1_to_v2", "wrong")
    assert re.search(r"sgid_index 0 is \S+ \(RoCE v1\), and port rxe0:1 has ah_attr.grh.dgid only "
                     r"as \S+ \(RoCE v2\)", output), output
    assert "sgid_index 1 would work" in output


@pytest.mark.parametrize("isolated", [["mlx4,ports=eth"]], indirect=True)
def test_an_address_that_was_removed(isolated, program):
    output = isolated.run(program, "loses_its_address", "wrong")
    assert re.search(r"mlx4_0:1 had the address 192.0.2.1 at index \d+, until that was removed",
                     output), output


@pytest.mark.parametrize("isolated", [["mlx4,ports=eth,netdev=lo"]], indirect=True)
def test_an_address_that_no_port_serves_is_not_listed_as_served(isolated):
    output = isolated.run("rping", "-s", "-a", "192.0.2.1", status=None)
    assert "no port of an adapter serves 192.0.2.1" in output
    assert "127.0.0.1" in (served := re.search("this machine's addresses: (.*)", output)[1])
    assert "192.0.2.1" not in served


@pytest.mark.parametrize("isolated", [["mlx4,ports=eth"]], indirect=True)
def test_a_link_local_address_whose_port_does_not_suit_the_id(isolated):
    output = isolated.run("ucmatose", "-f", "gid", "-b", "fe80::1", status=None)
    assert "fe80::1 is an IP address of this machine, but the ports that have it do not" in output
    # The devices that `rdma link add` could make are not there yet.
    assert "no port" not in output and "is not active" not in output


def test_the_lids_are_those_of_devices_that_exist(make_fabric, program):
    output = make_fabric("mlx4,ports=ib,totalvfs=2").run(program, "names_nobody", "wrong")
    assert re.search(r"the LIDs are \d+ for mlx4_0:1$", output, re.M), output


def test_a_key_whose_deregistration_has_not_finished(fabric, program):
    output = fabric.run(program, "meets_a_deregistration", "wrong")
    rkey = re.search(r"rkey=(\w+)", output)[1]
    assert re.search(rf"rkey {rkey} names a region of .*, which is being deregistered", output)
    assert "rkey 0x0" not in output


def test_a_receive_queue_that_libfabric_may_have_filled(fabric, program):
    assert "the receive queue is full" in fabric.run(program, "fills_receive_queue", "wrong")
    assert "softhca" not in fabric.run(program, "fills_receive_queue", "right")
