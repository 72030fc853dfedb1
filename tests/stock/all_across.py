"""Every program between two hosts, on a clean link and a lossy one. tools/test-network runs it."""

import across
import pytest
from across import ROWS
from two_hosts import IPV4, IPV6

PERFTEST = [f"ib_{operation}_{kind}" for operation in ("send", "write", "read", "atomic")
            for kind in ("lat", "bw")]

each_link = pytest.mark.parametrize("loss", [0, 2], ids=["clean", "lossy"])
each_family = pytest.mark.parametrize("row", [IPV4, IPV6], ids=["ipv4", "ipv6"])
each_address = pytest.mark.parametrize("row", ROWS.values(), ids=ROWS.keys())


@each_link
@each_family
@pytest.mark.parametrize("options", [[], ["-e"]], ids=["polling", "events"])
@pytest.mark.parametrize("kind", ["rc", "srq"])
def test_a_reliable_pingpong(hosts, kind, options, row, loss):
    hosts.lose(loss)
    across.pingpong(hosts.listen(), kind, *options, row=row, loss=loss)


@each_address
@pytest.mark.parametrize("kind", ["uc", "ud"])
def test_an_unreliable_pingpong(hosts, kind, row):
    across.pingpong(hosts.listen(), kind, row=row)


@each_link
@pytest.mark.parametrize("program", PERFTEST)
def test_perftest(hosts, program, loss):
    hosts.lose(loss)
    across.perftest(hosts.listen(), program, loss=loss)


@each_link
@pytest.mark.parametrize("command", [
    "ib_write_bw -b", "ib_read_bw -b", "ib_send_bw --use-srq", "ib_write_bw -c XRC",
    "ib_atomic_bw -A CMP_AND_SWAP"])
def test_a_mode_of_perftest(hosts, command, loss):
    hosts.lose(loss)
    across.perftest(hosts.listen(), *command.split(), row=IPV6, loss=loss)


@each_link
def test_a_send_completes_before_the_reply_to_it(hosts, loss):
    """perftest 4.5 counts on that order, which a lost acknowledgement upsets on any adapter."""
    hosts.lose(loss, acknowledgements=False)
    across.perftest(hosts.listen(), "ib_send_lat", "-e", loss=loss)


@each_link
@each_address
@pytest.mark.parametrize("run", [across.rping, across.rstream])
def test_a_verified_stream(hosts, run, row, loss):
    hosts.lose(loss)
    run(hosts.listen(), row, loss)


@each_link
def test_a_file_arrives_as_it_was(hosts, loss):
    hosts.lose(loss)
    across.rcopy(hosts.listen(), loss)


@each_family
def test_udaddy(hosts, row):
    across.udaddy(hosts.listen(), row)


@pytest.mark.parametrize("adapter", ["mlx5,ports=eth", "qedr", "rxe"])
def test_another_model_talks_to_mlx4(hosts, adapter):
    hosts.lose(2)
    hosts.server.start_fabric("--listen", adapters=[adapter])
    hosts.client.start_fabric("--listen")
    across.rping(hosts, loss=2)


@each_link
@pytest.mark.parametrize("command", [*PERFTEST, "ib_write_bw -c XRC", "ib_read_bw --odp"])
def test_perftest_on_mlx5(hosts, command, loss):
    hosts.lose(loss)
    across.perftest(hosts.listen("mlx5,ports=eth"), *command.split(), loss=loss)


@each_link
@pytest.mark.parametrize("adapter", ["mlx5,ports=eth", "mlx5,ports=eth,devx=off"])
def test_open_mpi_posts_directly_on_mlx5(hosts, compile_c, adapter, loss):
    hosts.lose(loss)
    across.open_mpi(hosts.listen(adapter), compile_c("mpicc.openmpi", "mpi_checks.c"),
                    ["collectives", "memory", "one-sided"], loss=loss, device="mlx5_0",
                    transports="rc_x,ud_x")


def test_xrc_connects_by_rdma_cm(hosts):
    outputs = hosts.listen().over_rdma_cm(["rdma_xserver", "-c", "x"],
                                          ["rdma_xclient", "-c", "x", "-s", hosts.address()])
    assert all("end 0" in output for output in outputs)


def test_connections_are_made_although_management_datagrams_get_lost(hosts):
    hosts.lose(2, management=True)
    common = ["ucmatose", "-c", 60, "-C", 10, "-S", 1000]
    for output in hosts.listen().over_rdma_cm(common, [*common, "-s", hosts.address()]):
        assert "data transfers complete" in output and "return status 0" in output
    hosts.assert_carried(60 * 10 * 1000, 60 * 10 * 1000, loss=2)


@each_link
@pytest.mark.parametrize("ranks_per_host", [1, 2])
def test_open_mpi(hosts, compile_c, ranks_per_host, loss):
    hosts.lose(loss)
    across.open_mpi(hosts.listen(), compile_c("mpicc.openmpi", "mpi_checks.c"),
                    ["collectives", "memory", "one-sided"], ranks_per_host, loss)
