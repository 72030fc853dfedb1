"""A fabric with hosts, on a machine that allows namespaces and on one that does not."""

import contextlib
import os
import subprocess

import pytest
from harness import UNPRIVILEGED, Fabric

each_machine = pytest.mark.parametrize("namespaces", [True, False], ids=["namespaces", "fallback"])


class Cluster(Fabric):
    """`start` and `run` use the first host. `softhca` is on its programs' PATH."""

    def __init__(self, softhca, environment, refusing=None, **options):
        self._prefix = [refusing] if refusing else []
        self.network = "127.192.2" if refusing else "192.0.2"
        path = f"{softhca.parent}:{environment['PATH']}"
        super().__init__(softhca, environment | {"PATH": path}, **options)

    def _spawn(self, command, env=()):
        return super()._spawn([*self._prefix, *command], env)

    def start_on(self, host, *command, env=()):
        return self._spawn([self.softhca, "run", "--host", host, "--", *command], env)

    def run_on(self, host, *command, env=(), status=0):
        return self.start_on(host, *command, env=env).finish(status)

    def shell(self, script, status=0):
        return self.run("sh", "-c", script, status=status)

    def states(self):
        return [host["state"] for host in self.status()["hosts"]]

    def received(self, host):
        """The bytes that have come to all of a host's ports."""
        return sum(4 * port["counters"]["port_rcv_data"] for adapter in self.status()["adapters"]
                   if adapter["host"] == host for port in adapter["ports"])


@pytest.fixture
def namespaces():
    """For a test that is not `each_machine`."""
    return True


@pytest.fixture
def make_cluster(installed_softhca, rdma_core, compile_c, namespaces):
    """As in `make_cluster(3, "mlx4,ports=ib")` or `make_cluster(config=...)`."""
    refusing = None if namespaces else compile_c("cc", "refusing.c", "-DNAMESPACES")
    if namespaces and subprocess.run(["unshare", "--map-root-user", "--net", "true"],
                                     **UNPRIVILEGED).returncode != 0:
        assert os.environ.get("CI") != "true"
        pytest.skip("this user cannot make namespaces")
    with contextlib.ExitStack() as clusters:
        def make(hosts=None, *adapters, options=(), config=None):
            options = [*options, *([f"--hosts={hosts}"] if hosts else [])]
            made = Cluster(installed_softhca, rdma_core, refusing, adapters=adapters,
                           options=["--quiet", *options], config=config)
            clusters.callback(made.close)
            assert {host["namespaces"] for host in made.status()["hosts"]} == {namespaces}
            return made
        yield make


@pytest.fixture
def cluster(make_cluster):
    """Three hosts with the default adapters."""
    return make_cluster(3)
