"""A user's test, for the pytest plugin as pip installs it."""

import pytest

ROUNDS, SIZE = 20, 60000


@pytest.mark.softhca(adapters="mlx5", hosts=3)
def test_each_host_reads_and_writes_the_memory_of_the_next(softhca):
    hosts = [host["name"] for host in softhca.status()["hosts"]]
    assert hosts == ["host1", "host2", "host3"]
    # With -V the client compares the bytes that come back.
    rping = ["rping", "-V", "-C", ROUNDS, "-S", SIZE]
    for port, (client, server) in enumerate(zip(hosts, hosts[1:] + hosts[:1]), 7174):
        listener = softhca.start(*rping, "-p", port, "-s", host=server)
        softhca.wait_for_listener(listener, port)
        assert "mismatch" not in softhca.run(*rping, "-p", port, "-c", "-a", server, host=client)
        listener.wait()
    for host in hosts:
        assert 4 * softhca.counters(f"{host}/mlx5_0")["port_rcv_data"] >= 2 * ROUNDS * SIZE
