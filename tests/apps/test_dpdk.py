"""DPDK's testpmd on mlx4, which writes the rings and doorbells itself, between two hosts."""

import re

import pytest
from clusters import make_cluster, namespaces  # noqa: F401

# Raw packet QPs need CAP_NET_RAW, which the tests' user lacks.
STRICT = "no-privilege"
QUEUES, BURSTS, LENGTH = 4, 4, 300
FRAMES = 32 * BURSTS
TESTPMD = ("exec stdbuf -oL dpdk-testpmd --no-huge -m 128 --no-shconf --no-telemetry "
           "--lcores 0@0,1@0 -a $(basename $(readlink /sys/class/infiniband/mlx4_0/device)) -- -i "
           "--no-mlockall --total-num-mbufs=4096 --forward-mode=rxonly --port-topology=chained")


def type_into(program, commands):
    program.process.stdin.write(commands.encode())
    program.say()


@pytest.fixture
def receive(make_cluster):  # noqa: F811
    """Gives what a receiver with these options prints about each frame that it is sent."""
    cluster = make_cluster(2, "mlx4,ports=eth")

    def testpmd(host, options):
        return cluster.start_on(host, "sh", "-c", f"{TESTPMD} {options}",
                                env={"XDG_RUNTIME_DIR": str(cluster.home),
                                     "RUNTIME_DIRECTORY": str(cluster.home)})

    def run(options):
        receiver = testpmd("host2", options)
        type_into(receiver, "set verbose 1\nstart")
        receiver.wait_for_output("rxonly packet forwarding - ports=1")
        mac = re.search(r"^Port 0: (\S+)", receiver.output, re.M)[1]
        sender = testpmd("host1", f"--eth-peer=0,{mac} --txonly-multi-flow --txpkts={LENGTH}")
        type_into(sender, f"start tx_first {BURSTS}")
        receiver.wait_for(lambda: receiver.output.count("ol_flags") >= FRAMES, "all had arrived")
        for program in (sender, receiver):
            type_into(program, "stop\nquit")
            program.finish()
        frames = re.findall(rf"dst={mac} .*length={LENGTH} .*\n.*", receiver.output)
        assert len(frames) == FRAMES and cluster.received("host2") >= FRAMES * LENGTH
        return frames
    return run


def test_frames_arrive_with_their_checksums_right(receive):
    assert all("RX_IP_CKSUM_GOOD" in frame for frame in receive("--enable-rx-cksum"))


def test_frames_are_spread_by_the_hash_that_they_bring(receive):
    queues = set()
    for frame in receive(f"--rxq={QUEUES} --txq={QUEUES} --rss-ip"):
        hashed, queue = re.search(r"RSS hash=(\w+) - RSS queue=(\w+)", frame).groups()
        # DPDK leaves the hash in the adapter's byte order.
        assert (int(hashed, 16) >> 24) % QUEUES == int(queue, 16)
        queues.add(queue)
    assert len(queues) == QUEUES
