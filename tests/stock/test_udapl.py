"""uDAPL, a whole library on the default fabric. Slower applications are in tests/apps."""

import os
import shutil

import pytest

DTEST_PORT = 15828


@pytest.mark.skipif(not shutil.which("dtest") and os.environ.get("CI") != "true",
                    reason="uDAPL is not installed, and Debian 13 no longer has it")
def test_dtest_validates_its_writes(default_fabric):
    # One after the other, since the port is fixed.
    for provider in ("ofa-v2-mlx4_0-1u", "ofa-v2-mlx4_0-1s"):
        command = ["dtest", "-P", provider, "-W", "-D", "-b", 4096, "-B", 100]
        for output in default_fabric.pair(command, [*command, "-h", "127.0.0.1"], DTEST_PORT):
            assert "PASSED" in output
    assert default_fabric.traffic().received_bytes >= 2 * 2 * 100 * 4096
