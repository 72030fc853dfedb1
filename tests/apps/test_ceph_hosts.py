"""Ceph on three hosts, each with a monitor and an OSD, through a crash, a partition and healing."""

import json
import random
import uuid

from harness import wait_until

HOSTS = ["host1", "host2", "host3"]
SIZE = 1 << 20
CONFIGURATION = """
[global]
ms_type = async+rdma
ms_async_rdma_device_name = mlx4_0
ms_async_rdma_receive_buffers = 2048
ms_async_rdma_receive_queue_len = 64
ms_async_rdma_send_buffers = 128
ms_async_rdma_buffer_size = 16384
ms_async_rdma_polling_us = 0
ms_async_op_threads = 1

fsid = {fsid}
mon_host = v2:192.0.2.1:3300,v2:192.0.2.2:3300,v2:192.0.2.3:3300
public_network = 192.0.2.0/24
ms_bind_msgr1 = false
auth_cluster_required = none
auth_service_required = none
auth_client_required = none
run_dir = {home}
admin_socket =
log_file = {home}/$name.log
mon_cluster_log_to_file = false
mon_data = {home}/mon-$id
mon_data_avail_crit = 0
mon_osd_min_down_reporters = 1
mon_osd_adjust_heartbeat_grace = false
osd_data = {home}/osd$id
osd_objectstore = bluestore
bluestore_block_size = 1073741824
osd_heartbeat_interval = 1
osd_heartbeat_grace = 8
osd_pool_default_size = 3
osd_pool_default_min_size = 2
"""


class Ceph:
    def __init__(self, cluster):
        self.cluster, self.objects = cluster, {}
        fsid = uuid.uuid4()
        (cluster.home / "ceph.conf").write_text(CONFIGURATION.format(fsid=fsid, home=cluster.home))
        cluster.run("monmaptool", "--create", "--fsid", fsid, "monmap", *(
            word for number, host in enumerate(HOSTS, 1)
            for word in ("--addv", host, f"[v2:192.0.2.{number}:3300]")))
        for host in HOSTS:
            cluster.run_on(host, "ceph-mon", "--mkfs", "-i", host, "--monmap", "monmap")
            self.start_monitor(host)
        for number, host in enumerate(HOSTS):
            osd = uuid.uuid4()
            cluster.run("mkdir", f"osd{number}")
            cluster.run("ceph", "osd", "new", osd, number)
            cluster.run_on(host, "ceph-osd", "--mkfs", "-i", number, "--osd-uuid", osd,
                           "--no-mon-config")
            self.start_osd(host)
        cluster.run("ceph", "osd", "pool", "create", "pool", 4)

    def start_monitor(self, host):
        self.cluster.start_on(host, "ceph-mon", "-f", "-i", host)

    def start_osd(self, host):
        self.cluster.start_on(host, "ceph-osd", "-f", "-i", HOSTS.index(host))

    def wait_for_osds(self, *up):
        def states():
            self.cluster.run("ceph", "osd", "dump", "-f", "json", "-o", "osds", timeout=120)
            osds = json.loads((self.cluster.home / "osds").read_text())["osds"]
            return tuple(osd["up"] for osd in osds)
        wait_until(lambda: states() == up, f"the OSDs to be {up}", timeout=240)

    def put(self, name):
        self.objects[name] = random.Random(name).randbytes(SIZE)
        (self.cluster.home / name).write_bytes(self.objects[name])
        self.cluster.run("rados", "-p", "pool", "put", name, name, timeout=240)

    def check(self):
        for name, content in self.objects.items():
            self.cluster.run("rados", "-p", "pool", "get", name, "found", timeout=240)
            assert (self.cluster.home / "found").read_bytes() == content, name


def test_ceph_keeps_its_data_through_a_crash_a_partition_and_the_healing(make_cluster):
    cluster = make_cluster(3, "mlx4,ports=ib")
    ceph = Ceph(cluster)
    ceph.wait_for_osds(1, 1, 1)
    ceph.put("healthy")
    assert min(map(cluster.received, HOSTS)) >= SIZE

    cluster.command("host", "host3", "crash")
    ceph.wait_for_osds(1, 1, 0)
    ceph.put("crashed")
    ceph.check()

    cluster.command("host", "host3", "boot")
    ceph.start_monitor("host3")
    ceph.start_osd("host3")
    ceph.wait_for_osds(1, 1, 1)
    ceph.put("booted")

    cluster.command("fault", "add", "partition,host=host2")
    ceph.wait_for_osds(1, 0, 1)
    ceph.put("parted")
    ceph.check()

    cluster.command("fault", "clear")
    ceph.wait_for_osds(1, 1, 1)
    before = cluster.received("host2")
    ceph.put("healed")
    assert cluster.received("host2") - before >= SIZE
    ceph.check()
