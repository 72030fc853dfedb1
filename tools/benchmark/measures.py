"""What the benchmark measures, and the goals. A new measure is one more entry in MEASURES."""

from collections.abc import Callable
from dataclasses import dataclass

from control_path import memory_among, round_of, time_among
from data_path import direct_post, on_model, on_shared_files, traffic
from limits import limit_rate, limit_time
from middleware import mpi_on, ucx_on
from network import perftest_across, segmented_udp, ucx_tcp_latency
from probes import MIB, Probe, cmtime, idle_mebibytes, perftest, rate_of, start_milliseconds, ucx
from soft_roce import on_soft_roce, on_softhca
from survey import SIZES, pairs_of


@dataclass(frozen=True)
class Unit:
    name: str
    #: What a probe's figure is multiplied by.
    scale: float = 1


@dataclass(frozen=True)
class Measure:
    """The bounds apply to the ratio to the peer, or without one to the figure itself."""

    name: str
    unit: Unit
    probe: Probe
    peer: Probe | None = None
    at_least: float | None = None
    at_most: float | None = None


MICROSECONDS = Unit("us")
MESSAGE_RATE = Unit("M/s")
MIB_MESSAGE_BANDWIDTH = Unit("GiB/s", 1e6 / 1024)

ROUND_TRIPS = 200_000
SMALL_MESSAGES = 3_000_000
LARGE_MESSAGES = 4000
OTHER_MODELS = ("qedr", "mthca", "rxe", "mlx5")
SEND_LATENCY = perftest("ib_send_lat", 40, ROUND_TRIPS)
WRITE_RATE = on_shared_files("ib_write_bw", 40, SMALL_MESSAGES)
UCX_RATE = ucx("tag_bw", 40, SMALL_MESSAGES)
SYSTEM_CALL_RATE = limit_rate("proc-mem", 40)

MEASURES = [
    # perftest's own buffers are private memory, as those from malloc are.
    Measure("send-latency-40", MICROSECONDS, SEND_LATENCY, ucx("tag_lat", 40, ROUND_TRIPS),
            at_most=1),
    Measure("send-rate-40", MESSAGE_RATE, perftest("ib_send_bw", 40, SMALL_MESSAGES), UCX_RATE,
            at_least=1),
    *(Measure(f"send-rate-{size}K", MESSAGE_RATE, perftest("ib_send_bw", size << 10, count),
              ucx("tag_bw", size << 10, count), at_least=1)
      for size, count in ((1, 1_000_000), (8, 300_000), (64, 40_000))),
    Measure("send-bandwidth-1M", MIB_MESSAGE_BANDWIDTH, perftest("ib_send_bw", MIB, LARGE_MESSAGES),
            ucx("tag_bw", MIB, LARGE_MESSAGES), at_least=1.2),
    Measure("write-latency-8", MICROSECONDS, perftest("ib_write_lat", 8, ROUND_TRIPS),
            limit_time("proc-mem"), at_most=1.15),
    *(Measure(f"{kind}-rate-40", MESSAGE_RATE, perftest(f"ib_{kind}_bw", 40, 500_000),
              SYSTEM_CALL_RATE, at_least=2) for kind in ("write", "read")),
    *(Measure(f"{kind}-rate-40-polled", MESSAGE_RATE,
              rate_of(traffic("polled", f"{kind}s", 40, "polled")), SYSTEM_CALL_RATE, at_least=10)
      for kind in ("write", "read")),
    *(Measure(f"{kind}-bandwidth-1M", MIB_MESSAGE_BANDWIDTH,
              perftest(f"ib_{kind}_bw", MIB, LARGE_MESSAGES),
              limit_rate("process_vm_writev", MIB), at_least=0.97) for kind in ("write", "read")),
    *(Measure(f"buffer-malloc-{size}", MICROSECONDS, traffic("malloc", "pingpong", size),
              ucx("tag_lat", size, 50_000)) for size in (64, 5000)),
    Measure("shared-write-latency", MICROSECONDS, on_shared_files("ib_write_lat", 8, ROUND_TRIPS),
            ucx("ucp_put_lat", 8, ROUND_TRIPS), at_most=1.3),
    Measure("shared-write-rate", MESSAGE_RATE, WRITE_RATE, UCX_RATE, at_least=1.5),
    Measure("shared-send-1M", MIB_MESSAGE_BANDWIDTH,
            on_shared_files("ib_send_bw", MIB, LARGE_MESSAGES), ucx("tag_bw", MIB, LARGE_MESSAGES),
            at_least=3),
    Measure("shared-write-1M", MIB_MESSAGE_BANDWIDTH,
            on_shared_files("ib_write_bw", MIB, LARGE_MESSAGES),
            ucx("ucp_put_bw", MIB, LARGE_MESSAGES), at_least=1),
    *(Measure(f"{model}-latency", MICROSECONDS, on_model(model, SEND_LATENCY),
              on_model("mlx4", SEND_LATENCY), at_most=1.5) for model in OTHER_MODELS),
    *(Measure(f"{model}-rate", MESSAGE_RATE, on_model(model, WRITE_RATE),
              on_model("mlx4", WRITE_RATE), at_least=1 / 1.5) for model in OTHER_MODELS),
    *(Measure(f"efa-{name}", unit, on_model("efa", perftest(*sends, "-c", "SRD", "-x", "0")),
              on_model("mlx4", perftest(*sends)), **bound)
      for name, unit, sends, bound in [
          ("latency", MICROSECONDS, ("ib_send_lat", 32, ROUND_TRIPS), {"at_most": 1.3}),
          ("rate", MESSAGE_RATE, ("ib_send_bw", 32, SMALL_MESSAGES), {"at_least": 1 / 1.3})]),
    Measure("direct-post", MICROSECONDS, direct_post(), at_most=100),
    Measure("direct-post-polling", MICROSECONDS, direct_post("polling"), at_most=2000),
    Measure("write-rate-1000-qps", MESSAGE_RATE,
            on_shared_files("ib_write_bw", 40, 3000, "-q", "1000"), WRITE_RATE, at_least=0.5),
    Measure("write-rate-2-threads", MESSAGE_RATE, rate_of(traffic("2 threads", "writers", 2)),
            rate_of(traffic("1 thread", "writers", 1)), at_least=1.7),
    Measure("write-rate-2-contexts", MESSAGE_RATE,
            rate_of(traffic("2 contexts", "writers", 2, "contexts")),
            rate_of(traffic("1 thread", "writers", 1)), at_least=1.7),
    Measure("buffer-64M-read", MIB_MESSAGE_BANDWIDTH,
            rate_of(traffic("64 MiB, read", "stream", MIB, 64 * MIB)),
            limit_rate("memcpy", MIB)),
    Measure("connections-1000", Unit("/s"), cmtime(1000), at_least=2000),
    Measure("connections-10000", Unit("/s"), cmtime(10_000), cmtime(1000), at_least=0.5, at_most=2),
    Measure("event-latency-8", MICROSECONDS, perftest("ib_send_lat", 8, 10_000, "-e"),
            limit_time("eventfd"), at_most=1.5),
    Measure("register-4K", MICROSECONDS, round_of("register", 0), limit_time("unix-socket"),
            at_most=4),
    Measure("register-100000", MICROSECONDS, round_of("register", 100_000), round_of("register", 0),
            at_most=1.2),
    Measure("fork-1G", Unit("ms", 1e-3), round_of("fork", 1024), round_of("fork", 0), at_most=1.1),
    Measure("connect-qp", MICROSECONDS, round_of("connect"), limit_time("unix-socket"), at_most=12),
    Measure("connect-qp-8-threads", MICROSECONDS, round_of("churn", 8), round_of("churn", 1),
            at_most=1.5),
    Measure("exit-100000", Unit("ms", 1e-3), round_of("exit", 100_000), round_of("exit", 0),
            at_most=1.5),
    Measure("create-cq", MICROSECONDS, round_of("cq", 100), limit_time("unix-socket")),
    Measure("create-cq-1M", Unit("ms", 1e-3), round_of("cq", 1_000_000)),
    *(Measure(f"{kind}-time-{count}", MICROSECONDS, time_among(kind, count), time_among(kind, 1000),
              at_most=2) for kind in ("qps", "regions") for count in (10_000, 100_000)),
    *(Measure(f"{kind}-memory-{count}", Unit("B"), memory_among(kind, count), at_most=most)
      for kind, most in (("qps", 2048), ("regions", None)) for count in (1000, 10_000, 100_000)),
    Measure("net-latency-8", MICROSECONDS, perftest_across("ib_send_lat", 8, 50_000),
            ucx_tcp_latency(8, 50_000), at_most=0.8),
    Measure("net-write-1M", MIB_MESSAGE_BANDWIDTH, perftest_across("ib_write_bw", MIB, 2000),
            segmented_udp(MIB), at_least=0.8),
    Measure("net-write-1M-loss", MIB_MESSAGE_BANDWIDTH,
            perftest_across("ib_write_bw", MIB, 2000, loss_percent=1),
            perftest_across("ib_write_bw", MIB, 2000), at_least=0.25),
    Measure("start", Unit("ms"), Probe("softhca run -- true", start_milliseconds), at_most=50),
    Measure("idle-memory", Unit("MiB"), Probe("an idle fabric", idle_mebibytes), at_most=20),
]


def middleware_beside(own: str) -> list[Measure]:
    def measure(name: str, unit: Unit, over: Callable[[str], Probe]) -> Measure:
        return Measure(f"{name}-{own}", unit, over("softhca"), over(own))
    return [
        measure("ucx-latency", MICROSECONDS, lambda way: ucx_on(way, "tag_lat", 8, 30_000)),
        measure("ucx-bandwidth", MIB_MESSAGE_BANDWIDTH,
                lambda way: ucx_on(way, "tag_bw", MIB, 1000)),
        measure("mpi-latency", MICROSECONDS, lambda way: mpi_on(way, 8, 30_000)),
        measure("mpi-bandwidth", MIB_MESSAGE_BANDWIDTH, lambda way: rate_of(mpi_on(way, MIB, 500))),
    ]


#: Taken only when they are named.
OPTIONAL_MEASURES = [
    *(Measure(f"wide-{name}-{size}", MESSAGE_RATE, probe, peer)
      for size, count in SIZES.items() for name, probe, peer in pairs_of(size, count)),
    Measure("million-qps-time", MICROSECONDS, time_among("qps", 1_000_000), time_among("qps", 1000),
            at_most=2),
    Measure("million-qps-memory", Unit("B"), memory_among("qps", 1_000_000), at_most=2048),
    *middleware_beside("sm"),
    *middleware_beside("tcp"),
    *(Measure(f"emulated-{name}", unit, on_softhca(probe), on_soft_roce(probe))
      for name, unit, probe in (
        ("latency-8", MICROSECONDS, perftest("ib_send_lat", 8, 1000)),
        ("rate-8", Unit("k/s", 1000), perftest("ib_write_bw", 8, 5000)),
        ("bandwidth-1M", Unit("MiB/s", 1e6), perftest("ib_write_bw", MIB, 30)))),
]
