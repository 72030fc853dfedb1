"""A Ceph monitor and two OSDs, which start as root and go on as the user ceph."""

import contextlib
import json
import os
import random
import shutil
import uuid

import pytest
from harness import Fabric, Program, free_port

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="the daemons start as root")

SIZE = 4 << 20
CONFIGURATION = """
[global]
ms_type = async+rdma
ms_async_rdma_device_name = mlx4_0
ms_async_rdma_receive_buffers = 1024
ms_async_rdma_receive_queue_len = 128
ms_async_rdma_send_buffers = 64
ms_async_rdma_polling_us = 0

fsid = {fsid}
mon_host = v2:127.0.0.1:{port}
public_addr = 127.0.0.1
cluster_addr = 127.0.0.1
ms_bind_msgr1 = false
auth_cluster_required = none
auth_service_required = none
auth_client_required = none
run_dir = {home}
admin_socket =
log_file = {home}/$name.log
mon_cluster_log_to_file = false
mon_data = {home}/mon
mon_data_avail_crit = 0
osd_data = {home}/osd$id
osd_objectstore = memstore
osd_crush_chooseleaf_type = 0
osd_pool_default_size = 2
"""
AS_CEPH = ["--setuser", "ceph", "--setgroup", "ceph"]


class RootsFabric(Fabric):
    def _spawn(self, command, env=()):
        self.programs.append(Program(command, env=self.environment | dict(env), cwd=self.home))
        return self.programs[-1]


@pytest.fixture(scope="module")
def cluster(installed_softhca, strict_seed):
    environment = {"PATH": "/usr/sbin:/usr/bin", "CEPH_CONF": "ceph.conf"}
    with contextlib.closing(RootsFabric(installed_softhca, environment,
                                        options=["--allow-user=ceph"])) as fabric:
        home, fsid, port = fabric.home, uuid.uuid4(), free_port()
        shutil.chown(home, "ceph")
        (home / "ceph.conf").write_text(CONFIGURATION.format(fsid=fsid, port=port, home=home))
        for folder in "mon", "osd0", "osd1":
            (home / folder).mkdir()
            shutil.chown(home / folder, "ceph")
        fabric.run("monmaptool", "--create", "--fsid", fsid, "--addv", "a",
                   f"[v2:127.0.0.1:{port}]", "monmap")
        fabric.run("ceph-mon", "--mkfs", "-i", "a", "--monmap", "monmap", *AS_CEPH)
        fabric.start("ceph-mon", "-f", "-i", "a", *AS_CEPH).wait_for_listener(port)
        for number in 0, 1:
            osd = uuid.uuid4()
            fabric.run("ceph", "osd", "new", osd, number)
            fabric.run("ceph-osd", "--mkfs", "-i", number, "--osd-uuid", osd, "--no-mon-config",
                       *AS_CEPH)
            fabric.start("ceph-osd", "-f", "-i", number, *AS_CEPH)
        fabric.run("ceph", "osd", "pool", "create", "pool", 4)
        fabric.run("rados", "-p", "pool", "create", "first", timeout=120)
        yield fabric


@pytest.mark.parametrize("fault", [None, "drop=2%", "qp-error,nth=5", "down,nth=5,for=1s"])
def test_an_object_is_replicated_and_read_back(cluster, fault):
    content = random.Random(str(fault)).randbytes(SIZE)
    (cluster.home / "written").write_bytes(content)
    before = cluster.traffic().received_bytes
    if fault:
        cluster.command("fault", "add", f"{fault},device=mlx4_0")
    cluster.run("rados", "-p", "pool", "put", "object", "written", timeout=120)
    cluster.run("rados", "-p", "pool", "get", "object", "found", timeout=120)
    faults = json.loads(cluster.command("fault", "list", "--json"))["faults"]
    cluster.command("fault", "clear")
    assert (cluster.home / "found").read_bytes() == content
    assert [each["struck"] > 0 for each in faults] == ([True] if fault else [])
    # To the primary, to its replica, and back.
    assert cluster.traffic().received_bytes - before >= 3 * SIZE
