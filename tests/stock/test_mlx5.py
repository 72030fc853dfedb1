"""The stock programs on a ConnectX-7, through stock libmlx5, with nothing tuned."""

import json
import re

import across
import pytest
from harness import correct_programs, each_rdma_core, free_port, version_of
from test_mpi import BYTES_PER_PAIR, FOR_UCX, PARTS, mca
from test_ucx import UCP_BATCH, UCT_BATCH, assert_no_complaint, run_batch
from two_hosts import IPV4

ROUNDS, SIZE = 100, 1024
#: With DEVX, UCX makes the same queues in another way, which has tests of its own.
INFINIBAND, ROCE = "mlx5,devx=off", "mlx5,ports=eth,devx=off"
each_link = pytest.mark.parametrize("adapter", [INFINIBAND, ROCE], ids=["infiniband", "roce"])


def assert_carried(fabric, payload, device="mlx5_0"):
    assert fabric.traffic(1, device).received_bytes >= payload


def pingpong(fabric, kind, *options, **ends):
    for output in fabric.both_ends(f"ibv_{kind}_pingpong", "-n", ROUNDS, "-s", SIZE, "-c",
                                   *options, **ends):
        assert f"{ROUNDS} iters in" in output and "invalid data" not in output


def perftest(fabric, command):
    _, output = fabric.both_ends(*command.split(), "-n", ROUNDS, "-F")
    size, count = re.search(r"#bytes.*\n\s*(\d+)\s+(\d+)", output).groups()
    assert int(count) >= ROUNDS
    assert_carried(fabric, int(size) * int(count))


@correct_programs
@each_rdma_core
@pytest.mark.parametrize("adapter, kind, options", [
    (INFINIBAND, "rc", ["-N", "-t"]), (ROCE, "rc", ["-g", 1, "-e"]), (INFINIBAND, "uc", []),
    (ROCE, "ud", ["-g", 1]), (INFINIBAND, "srq", [])], ids=["wr", "events", "uc", "ud", "srq"])
def test_a_pingpong_runs(make_fabric, adapter, kind, options):
    fabric = make_fabric(adapter)
    pingpong(fabric, kind, *options)
    assert_carried(fabric, 2 * ROUNDS * SIZE)


@correct_programs
@pytest.mark.parametrize("adapter, command", [
    (INFINIBAND, "ib_write_bw"), (ROCE, "ib_send_lat"), (INFINIBAND, "ib_read_bw -c XRC"),
    (INFINIBAND, "ib_send_bw -c DC -q 2"), (ROCE, "ib_atomic_lat -c DC")])
def test_perftest_runs(make_fabric, adapter, command):
    perftest(make_fabric(adapter), command)


@correct_programs
@pytest.mark.parametrize("command", ["ib_read_bw", "ib_send_bw -c DC"])
def test_strict_mode_finds_nothing_in_perftests_wr_calls(make_fabric, command):
    perftest(make_fabric(INFINIBAND, options=["--strict=no-leaks"]), command)


@correct_programs
def test_a_virtual_function_talks_to_an_older_connectx(make_fabric):
    fabric = make_fabric("mlx5,vfs=1", "mlx4,ports=ib")
    pingpong(fabric, "rc", server=["-d", "mlx5_1"], client=["-d", "mlx4_0"])
    assert_carried(fabric, ROUNDS * SIZE, "mlx4_0")


@correct_programs
@each_link
def test_ucx_finds_its_direct_transports(make_fabric, adapter):
    output = make_fabric(adapter).run("ucx_info", "-d")
    assert_no_complaint(output)
    assert set(re.findall(r"Transport: (\w+)\n#\s+Device: mlx5_0:1", output)) == {
        "rc_verbs", "ud_verbs", "rc_mlx5", "ud_mlx5", "dc_mlx5"}


@correct_programs
@pytest.mark.parametrize("adapter, transports", [
    (INFINIBAND, "^sm,tcp"), (ROCE, "ud_x"), (ROCE, "dc_x")])
def test_ucx_moves_tags_puts_gets_and_atomics(make_fabric, adapter, transports):
    fabric = make_fabric(adapter)
    assert_carried(fabric, run_batch(fabric, UCP_BATCH, env={"UCX_TLS": transports}))


@correct_programs
@pytest.mark.parametrize("transport", ["rc_mlx5", "dc_mlx5"])
def test_each_operation_of_a_direct_transport_crosses_the_adapter(make_fabric, transport):
    fabric = make_fabric(INFINIBAND)
    # Without DEVX that release aims its atomics beside their target.
    batch = [row for row in UCT_BATCH
             if version_of("libucx0") != (1, 18) or row[0] not in ("add_mr", "fadd", "cswap")]
    assert_carried(fabric, run_batch(fabric, batch, "-x", transport, "-d", "mlx5_0:1"))


@correct_programs
def test_ucx_sleeps_on_cqs_that_it_has_armed_by_itself(make_fabric):
    fabric = make_fabric(INFINIBAND)
    batch = [("tag_lat", size, "-I -E sleep") for size in (8, 100000)]
    assert_carried(fabric, run_batch(fabric, batch, env={"UCX_TLS": "rc_x"}))


@pytest.mark.parametrize("adapter, transports", [("mlx5", "rc_x"), (ROCE, "dc_x")])
def test_strict_mode_finds_nothing_in_ucxs_direct_posts(make_fabric, adapter, transports):
    fabric = make_fabric(adapter, options=["--strict"])
    batch = [("tag_bw", 100000, ""), ("ucp_put_bw", 100000, ""), ("ucp_get", 5000, ""),
             ("ucp_fadd", 8, ""), ("tag_lat", 8, "-I -E sleep")]
    assert_carried(fabric, run_batch(fabric, batch, env={"UCX_TLS": transports}))


def test_devlink_lists_the_adapter_and_says_that_roce_is_on(make_fabric):
    fabric = make_fabric("mlx4", "mlx5")
    function = fabric.run("realpath", "/sys/class/infiniband/mlx5_0/device").split("/")[-1].strip()
    name = f"pci/{function}"
    assert list(json.loads(fabric.run("/sbin/devlink", "-j", "dev"))["dev"]) == [name]
    ask = ["/sbin/devlink", "dev", "param", "show", name, "name"]
    assert "cmode driverinit value true" in fabric.run(*ask, "enable_roce")
    assert "Invalid argument" in fabric.run(*ask, "max_macs", status=1)
    assert "not supported" in fabric.run("/sbin/devlink", "dev", "eswitch", "show", name, status=1)
    assert "No such device" in fabric.run("/sbin/devlink", "dev", "show", "pci/0:0", status=1)


@correct_programs
def test_open_mpi_runs_on_what_ucx_picks(make_fabric, compile_c):
    """Debian's configuration turns UCX off."""
    fabric = make_fabric(INFINIBAND)
    output = fabric.run("mpirun.openmpi", "--oversubscribe", *mca(pml="ucx", osc="ucx"), "-n", 2,
                        compile_c("mpicc.openmpi", "mpi_checks.c"), *PARTS,
                        env={"UCX_TLS": "^sm"} | FOR_UCX)
    assert output.splitlines() == [f"{part}: correct on 2 ranks" for part in PARTS]
    assert_carried(fabric, 2 * BYTES_PER_PAIR)


def test_rc_crosses_a_lossy_wire_and_dc_says_that_it_does_not(hosts):
    hosts.lose(2)
    across.pingpong(hosts.listen(ROCE), "rc", loss=2, rounds=ROUNDS)
    command = ["ib_write_bw", "-c", "DC", "-F", "-x", IPV4, "-u", 8, "-p", port := free_port()]
    hosts.server.fabric.start(*command).wait_for_listener(port)
    output = hosts.client.fabric.run(*command, hosts.address(), status=None)
    assert "IBV_WC_RETRY_EXC_ERR" in output and "DC works only within a fabric" in output
