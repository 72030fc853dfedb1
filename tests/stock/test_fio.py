"""fio's rdma engine."""

import pytest
from harness import INFINIBAND, QUIET, ROCE, free_port

BLOCK, BLOCKS = 64 << 10, 32


@pytest.mark.parametrize("verb", ["write", "read", "send"])
def test_each_verb_moves_the_whole_job(fabric, verb):
    job = ["fio", "--name=job", "--ioengine=rdma", f"--port={free_port()}", f"--bs={BLOCK}",
           f"--size={BLOCK * BLOCKS}"]
    # The receiver asks for no retries, so it has a buffer for every block.
    server = fabric.start("stdbuf", "-oL", *job, "--rw=read", f"--iodepth={BLOCKS}", env=QUIET)
    server.wait_for_output("waiting for connection")
    client = fabric.run(*job, "--rw=write", "--iodepth=4", "--hostname=127.0.0.1", f"--verb={verb}",
                        env=QUIET)
    assert "err= 0" in client and f"issued rwts: total=0,{BLOCKS},0,0" in client, client
    assert "fail" not in server.finish() + client
    carried = sum(fabric.traffic(port).received_bytes for port in (INFINIBAND, ROCE))
    assert BLOCK * BLOCKS <= carried < 1.1 * BLOCK * BLOCKS
