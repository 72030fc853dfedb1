"""A user's tests that run programs. test_pytest_plugin.py says how each has to end."""

import os

import pytest

MEMORY = os.environ["MEMORY"]
pytestmark = pytest.mark.softhca(adapters="mlx4,ports=eth")


@pytest.mark.parametrize("attempt", range(2))
def test_fresh_fabric(softhca, attempt):
    assert softhca.counters()["port_xmit_packets"] == 0 and softhca.faults() == []
    fault = softhca.add_fault("drop,type=rc,opcode=write,nth=1")
    server = softhca.start("rping", "-s", "-C", 3, "-p", 7174)
    softhca.wait_for_listener(server, 7174)
    assert "rdma-ping-2" in softhca.run("rping -c -v -C 3 -a 127.0.0.1 -p 7174".split())
    server.wait()
    assert [(each["id"], each["struck"]) for each in softhca.faults()] == [(fault, 1)]
    assert softhca.counters("mlx4_0", port=1)["port_xmit_packets"] > 20


@pytest.mark.softhca("rxe", "qedr", seed=5)
def test_marker(softhca):
    assert [adapter["name"] for adapter in softhca.status()["adapters"]] == ["rxe0", "qedr0"]
    assert softhca.seed == 5


@pytest.mark.softhca(hosts=2)
def test_hosts(softhca):
    address = softhca.status()["hosts"][1]["address"]
    server = softhca.start("rping", "-s", "-C", 1, host="host2")
    softhca.wait_for_listener(server, 7174)
    softhca.run("rping", "-c", "-C", 1, "-a", address, host="host1")
    assert softhca.counters("host2/mlx4_0")["port_rcv_packets"] > 5


@pytest.mark.softhca(strict=True)
def test_finding(softhca):
    softhca.run("sh", "-c", "$0 reuses_buffer wrong", MEMORY, status=None)


@pytest.mark.softhca(strict="no-leaks", fail_on_findings=False)
def test_expected_finding(softhca):
    softhca.run(MEMORY, "reuses_buffer", "wrong", status=66)
    assert [each["check"] for each in softhca.findings()] == ["send-buffer"]


@pytest.mark.softhca(strict=True)
def test_finding_in_a_nested_fabric(softhca):
    softhca.run(softhca.softhca, "run", "--private", MEMORY, "frees", "wrong", status=None)


@pytest.mark.softhca(adapters=["mxl4"])
def test_bad_adapter(softhca):
    pass


@pytest.mark.softhca(stirct=True)
def test_bad_keyword(softhca):
    pass
