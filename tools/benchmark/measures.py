"""What the benchmark measures, and the goals. A new measure is one more entry in MEASURES."""

from collections.abc import Callable
from dataclasses import dataclass

from control_path import memory_among, round_of, time_among
from data_path import by_system_call, on_model, traffic
from limits import limit_rate, limit_time
from middleware import mpi_on, ucx_on
from network import perftest_across, segmented_udp, ucx_tcp_latency
from probes import MIB, Probe, cmtime, idle_mebibytes, perftest, rate_of, start_milliseconds, ucx
from soft_roce import on_soft_roce, on_softhca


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
SMALL_MESSAGES = 5_000_000
LARGE_MESSAGES = 10_000
OTHER_MODELS = ("qedr", "mthca", "rxe")
SEND_LATENCY = perftest("ib_send_lat", 8, ROUND_TRIPS)
WRITE_RATE = perftest("ib_write_bw", 8, SMALL_MESSAGES)

MEASURES = [
    Measure("send-latency-8", MICROSECONDS, SEND_LATENCY, ucx("tag_lat", 8, ROUND_TRIPS),
            at_most=1),
    Measure("write-latency-8", MICROSECONDS, perftest("ib_write_lat", 8, ROUND_TRIPS),
            ucx("ucp_put_lat", 8, ROUND_TRIPS), at_most=1.3),
    Measure("send-rate-8", MESSAGE_RATE, perftest("ib_send_bw", 8, SMALL_MESSAGES),
            ucx("tag_bw", 8, SMALL_MESSAGES), at_least=1),
    Measure("write-rate-8", MESSAGE_RATE, WRITE_RATE, ucx("tag_bw", 8, SMALL_MESSAGES), at_least=2),
    Measure("send-bandwidth-1M", MIB_MESSAGE_BANDWIDTH, perftest("ib_send_bw", MIB, LARGE_MESSAGES),
            ucx("tag_bw", MIB, LARGE_MESSAGES), at_least=2),
    *(Measure(f"{kind}-bandwidth-1M", MIB_MESSAGE_BANDWIDTH,
              perftest(f"ib_{kind}_bw", MIB, LARGE_MESSAGES),
              ucx("ucp_put_bw", MIB, LARGE_MESSAGES), at_least=0.9) for kind in ("write", "read")),
    *(Measure(f"{model}-latency-8", MICROSECONDS, on_model(model, SEND_LATENCY),
              on_model("mlx4", SEND_LATENCY), at_most=1.5) for model in OTHER_MODELS),
    *(Measure(f"{model}-rate-8", MESSAGE_RATE, on_model(model, WRITE_RATE),
              on_model("mlx4", WRITE_RATE), at_least=1 / 1.5) for model in OTHER_MODELS),
    Measure("copy-latency-8", MICROSECONDS, by_system_call(perftest("ib_send_lat", 8, 50_000)),
            limit_time("process_vm_writev"), at_most=1.3),
    Measure("copy-bandwidth-1M", MIB_MESSAGE_BANDWIDTH,
            by_system_call(perftest("ib_write_bw", MIB, 4000)),
            limit_rate("process_vm_writev", MIB), at_least=0.85),
    Measure("write-rate-1000-qps", MESSAGE_RATE, perftest("ib_write_bw", 8, 5000, "-q", "1000"),
            WRITE_RATE, at_least=0.5),
    Measure("write-rate-2-threads", MESSAGE_RATE, rate_of(traffic("2 threads", "writers", 2)),
            rate_of(traffic("1 thread", "writers", 1)), at_least=1.7),
    Measure("write-rate-2-contexts", MESSAGE_RATE,
            rate_of(traffic("2 contexts", "writers", 2, "contexts")),
            rate_of(traffic("1 thread", "writers", 1)), at_least=1.7),
    *(Measure(f"buffer-{name}", MICROSECONDS, traffic(str(name), "pingpong", size, *shape),
              traffic("whole pages", "pingpong", size, "pages"))
      for name, size, *shape in (("malloc-64", 64, "malloc"), ("malloc-5000", 5000, "malloc"),
                                 ("threads", 64, "pages", "threads"),
                                 ("threads-fresh", 64, "pages", "threads-fresh"))),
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
    *(Measure(f"{kind}-time-{count}", MICROSECONDS, time_among(kind, count), time_among(kind, 1000),
              at_most=2) for kind in ("qps", "regions") for count in (10_000, 100_000)),
    *(Measure(f"{kind}-memory-{count}", Unit("B"), memory_among(kind, count), at_most=most)
      for kind, most in (("qps", 2048), ("regions", None)) for count in (1000, 10_000, 100_000)),
    Measure("net-latency-8", MICROSECONDS, perftest_across("ib_send_lat", 8, 50_000),
            ucx_tcp_latency(8, 50_000), at_most=1),
    Measure("net-write-1M", MIB_MESSAGE_BANDWIDTH, perftest_across("ib_write_bw", MIB, 2000),
            segmented_udp(MIB), at_least=0.5),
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
    *middleware_beside("sm"),
    *middleware_beside("tcp"),
    *(Measure(f"emulated-{name}", unit, on_softhca(probe), on_soft_roce(probe))
      for name, unit, probe in (
        ("latency-8", MICROSECONDS, perftest("ib_send_lat", 8, 1000)),
        ("rate-8", Unit("k/s", 1000), perftest("ib_write_bw", 8, 5000)),
        ("bandwidth-1M", Unit("MiB/s", 1e6), perftest("ib_write_bw", MIB, 30)))),
]
