"""What the benchmark measures, and the goals. A new measure is one more entry in MEASURES."""

from dataclasses import dataclass

from control_path import memory_among, round_of, time_among
from limits import limit_time
from probes import MIB, Probe, cmtime, idle_mebibytes, perftest, start_milliseconds, ucx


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

MEASURES = [
    Measure("send-latency-8", MICROSECONDS, perftest("ib_send_lat", 8, ROUND_TRIPS),
            ucx("tag_lat", 8, ROUND_TRIPS), at_most=2),
    Measure("write-latency-8", MICROSECONDS, perftest("ib_write_lat", 8, ROUND_TRIPS),
            ucx("ucp_put_lat", 8, ROUND_TRIPS)),
    Measure("send-rate-8", MESSAGE_RATE, perftest("ib_send_bw", 8, SMALL_MESSAGES),
            ucx("tag_bw", 8, SMALL_MESSAGES)),
    Measure("write-rate-8", MESSAGE_RATE, perftest("ib_write_bw", 8, SMALL_MESSAGES),
            ucx("tag_bw", 8, SMALL_MESSAGES), at_least=1),
    Measure("send-bandwidth-1M", MIB_MESSAGE_BANDWIDTH, perftest("ib_send_bw", MIB, LARGE_MESSAGES),
            ucx("tag_bw", MIB, LARGE_MESSAGES)),
    Measure("write-bandwidth-1M", MIB_MESSAGE_BANDWIDTH,
            perftest("ib_write_bw", MIB, LARGE_MESSAGES), ucx("ucp_put_bw", MIB, LARGE_MESSAGES),
            at_least=0.8),
    Measure("read-bandwidth-1M", MIB_MESSAGE_BANDWIDTH, perftest("ib_read_bw", MIB, LARGE_MESSAGES),
            ucx("ucp_put_bw", MIB, LARGE_MESSAGES)),
    Measure("connections-1000", Unit("/s"), cmtime(1000), at_least=2000),
    Measure("connections-10000", Unit("/s"), cmtime(10_000), cmtime(1000), at_least=0.5, at_most=2),
    Measure("event-latency-8", MICROSECONDS, perftest("ib_send_lat", 8, 10_000, "-e"),
            limit_time("eventfd"), at_most=1.5),
    Measure("register-4K", MICROSECONDS, round_of("register"), limit_time("unix-socket"),
            at_most=4),
    Measure("connect-qp", MICROSECONDS, round_of("connect"), limit_time("unix-socket"), at_most=12),
    *(Measure(f"{kind}-time-{count}", MICROSECONDS, time_among(kind, count), time_among(kind, 1000),
              at_most=2) for kind in ("qps", "regions") for count in (10_000, 100_000)),
    *(Measure(f"{kind}-memory-{count}", Unit("B"), memory_among(kind, count), at_most=most)
      for kind, most in (("qps", 2048), ("regions", None)) for count in (1000, 10_000, 100_000)),
    Measure("start", Unit("ms"), Probe("softhca run -- true", start_milliseconds), at_most=50),
    Measure("idle-memory", Unit("MiB"), Probe("an idle fabric", idle_mebibytes), at_most=20),
]
