"""Latency and bandwidth against message size, beside UCX, as one SVG picture."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from probes import Probe, perftest, ucx
from rig import Rig

SIZES = [8 << step for step in range(0, 18, 2)] + [1 << 20]
WIDTH, HEIGHT, MARGIN = 430, 300, 52


@dataclass(frozen=True)
class Line:
    name: str
    style: str
    #: One for each of SIZES.
    values: Sequence[float]


@dataclass(frozen=True)
class Panel:
    title: str
    lines: Sequence[Line]


def measure_panels(rig: Rig, rounds: int) -> list[Panel]:
    def medians(probes: Sequence[Probe]) -> list[float]:
        turns = [[probe.sample(rig) for probe in probes] for _ in range(rounds)]
        return [median(samples) for samples in zip(*turns)]

    rows = []
    for size in SIZES:
        trips, messages = min(50_000, (1 << 31) // size), min(2_000_000, (1 << 32) // size)
        latencies = medians([perftest("ib_send_lat", size, trips), ucx("tag_lat", size, trips),
                             perftest("ib_write_lat", size, trips)])
        rates = medians([perftest("ib_send_bw", size, messages), ucx("tag_bw", size, messages),
                         perftest("ib_write_bw", size, messages)])
        rows.append(latencies + [rate * 1e6 * size / 2**30 for rate in rates])
    columns = list(zip(*rows))
    kinds = [("softhca send", 'stroke="#1f66b3"'), ("UCX tagged", 'stroke="#777"'),
             ("softhca write", 'stroke="#c8571b" stroke-dasharray="6 3"')]
    return [Panel(title, [Line(name, style, columns[first + at])
                          for at, (name, style) in enumerate(kinds)])
            for title, first in (("Latency (µs)", 0), ("Bandwidth (GiB/s)", len(kinds)))]


def name_size(size: int) -> str:
    return f"{size >> 20} MiB" if size >> 20 else f"{size >> 10} KiB" if size >> 10 else f"{size} B"


def draw_panel(panel: Panel) -> list[str]:
    """Both axes are logarithmic."""
    values = [value for line in panel.lines for value in line.values]
    low, high = math.floor(math.log10(min(values))), math.ceil(math.log10(max(values)))
    left, right, top, bottom = MARGIN, WIDTH - 24, 34, HEIGHT - 44

    def x_of(size: int) -> float:
        return left + (right - left) * math.log(size / SIZES[0], SIZES[-1] / SIZES[0])

    def y_of(value: float) -> float:
        return bottom - (bottom - top) * (math.log10(value) - low) / max(high - low, 1)

    parts = [f'<text x="{left}" y="20" font-weight="bold">{panel.title}</text>',
             f'<text x="{(left + right) / 2}" y="{HEIGHT - 8}" text-anchor="middle">'
             "Message size</text>"]
    for power in range(low, high + 1):
        y = y_of(10.0 ** power)
        parts.append(f'<path d="M{left} {y:.1f}H{right}" stroke="#ddd"/><text x="{left - 6}" '
                     f'y="{y + 4:.1f}" text-anchor="end">{10.0 ** power:g}</text>')
    for size in (8, 128, 2 << 10, 32 << 10, 1 << 20):
        parts.append(f'<text x="{x_of(size):.1f}" y="{bottom + 16}" text-anchor="middle">'
                     f"{name_size(size)}</text>")
    for row, line in enumerate(panel.lines):
        points = " ".join(f"{x_of(size):.1f},{y_of(value):.1f}"
                          for size, value in zip(SIZES, line.values))
        y = top + 14 + 16 * row
        parts.append(f'<g fill="none" stroke-width="2" {line.style}><polyline points="{points}"/>'
                     f'<path d="M{left + 8} {y}h24"/></g>'
                     f'<text x="{left + 38}" y="{y + 4}">{line.name}</text>')
    return parts


def draw(panels: Sequence[Panel]) -> str:
    width = WIDTH * len(panels)
    parts = [f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{HEIGHT}" '
             'font-family="sans-serif" font-size="12">',
             f'<rect width="{width}" height="{HEIGHT}" fill="white"/>']
    for at, panel in enumerate(panels):
        parts += [f'<g transform="translate({at * WIDTH})">', *draw_panel(panel), "</g>"]
    return "\n".join([*parts, "</svg>", ""])
