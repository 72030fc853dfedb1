"""tgt serves a disk over iSER to libiscsi."""

from harness import free_port

# libiscsi parses a response after it has posted its buffer again.
STRICT = "no-poison"
TARGET = "iqn.2026-01.example:disk"
INITIATOR = "iqn.2026-01.example:initiator"


def test_many_logins_each_find_what_the_last_wrote(default_fabric, build, strict_seed):
    logins = 100 if strict_seed is None else 4
    fabric, port = default_fabric, free_port()
    environment = {"TGT_IPC_SOCKET": str(fabric.home / "tgtd")}
    fabric.run("truncate", "--size=1M", "disk")
    fabric.start("tgtd", "-f", "--iscsi", f"portal=127.0.0.1:{port}", "--iser",
                 "pool_sz_mb=8", env=environment).wait_for_listener(port)
    for words in (["--mode", "target", "--op", "new", "--targetname", TARGET],
                  ["--mode", "logicalunit", "--op", "new", "--lun", 1, "--backing-store", "disk"],
                  ["--mode", "target", "--op", "bind", "--initiator-address", "ALL"],
                  ["--mode", "target", "--op", "bind", "--initiator-name", INITIATOR]):
        fabric.run("tgtadm", "--lld", "iser", "--tid", 1, *words, env=environment)
    output = fabric.run(build("cc", "iser_logins.c", "-liscsi"), "127.0.0.1:3260", TARGET, logins,
                        timeout=180)
    assert f"{logins} sessions were correct" in output
    assert fabric.traffic(device="mlx4_1").received_bytes >= logins * 2 * 65536
