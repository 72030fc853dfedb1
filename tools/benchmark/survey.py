"""Every kind of operation in a stream, beside the plainest one that moves as many bytes."""

from collections.abc import Iterator

from data_path import embedded, on_fabric, traffic
from probes import Probe, perftest, rate_of

#: Sizes that nothing is tuned for, and how many messages of each are sent.
SIZES = {100: 100_000, 3000: 50_000, 70_000: 3000}
FABRICS = {"strict": "--strict",
           "capture": "--capture={runtime}/survey.pcapng", "drop": "--fault=drop=1%"}


def pairs_of(size: int, count: int) -> Iterator[tuple[str, Probe, Probe]]:
    """A name, a probe and its peer. Each gives messages per µs."""
    def stream(kind: str, *options: str) -> Probe:
        return perftest(f"ib_{kind}_bw", size, count, *options)

    send, write = stream("send"), stream("write")
    yield "write", write, send
    yield "read", stream("read"), write
    yield "uc", stream("write", "--connection=UC"), write
    yield "xrc", stream("write", "--connection=XRC"), write
    yield "srq", stream("send", "--use-srq"), send
    yield "events", stream("send", "--events"), send
    yield "list", stream("write", "--post_list=20"), write
    yield ("segments", rate_of(traffic("16 SGEs", "writes", size, "gathered")),
           rate_of(traffic("1 SGE", "writes", size)))
    if size <= 2048:
        yield "ud", stream("send", "--connection=UD"), send
    if size <= 256:
        yield "inline", stream("send", f"--inline_size={size}"), send
        yield "atomic", perftest("ib_atomic_bw", 8, count), write
    # perftest posts with ibv_wr_* on this model.
    yield ("wr", on_fabric("ibv_wr_*", send, "--adapter=mlx5"),
           on_fabric("ibv_post_send", stream("send", "--use_old_post_send"), "--adapter=mlx5"))
    yield "embedded", rate_of(embedded("send", size)), send
    # With the usual 67 ms, a few lost NAKs would take nearly all of the time.
    impatient = perftest("ib_send_bw", size, count // 2, "--qp-timeout=8")
    for name, option in FABRICS.items():
        yield name, on_fabric(name, impatient, option), send
