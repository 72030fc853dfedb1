"""Runs stock perftest between two processes on a software adapter, and prints its tables."""

import sys

from rig import SOFTHCA, Failure, make_rig

STEPS = {
    "Latency of 8-byte sends": "ib_send_lat -F -s 8 -n 10000",
    "Rate of 8-byte sends": "ib_send_bw -F -s 8 -n 1000000",
    "Bandwidth of 1 MiB RDMA writes": "ib_write_bw -F -s 1048576 -n 5000",
}


def main() -> None:
    with make_rig() as rig:
        print(f"\n$ softhca run -- ibv_devices\n{rig.run(*rig.inside, 'ibv_devices')}")
        for title, command in STEPS.items():
            print(f"# {title}\n$ softhca run -- {command} &\n$ softhca run -- {command} 127.0.0.1",
                  flush=True)
            lines = rig.pair(rig.inside, command.split()).splitlines()
            table = [line for line in lines if line.lstrip().startswith(("#bytes", *"123456789"))]
            print("\n".join(table), end="\n\n")
        print(f"$ softhca status\n{rig.run(SOFTHCA, 'status', '--fabric=bench')}", end="")


if __name__ == "__main__":
    try:
        main()
    except Failure as failure:
        sys.exit(f"tools/demo: {failure}")
