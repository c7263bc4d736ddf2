"""The geometry of the HTML report's two pictures: memory over time, and the collectives of a hang."""

from dataclasses import dataclass

from fsdp_conformance.report.results import CaseResult, MemoryChart
from fsdp_conformance.report.text import one_line
from fsdp_conformance.report.wording import describe_bytes

_MAX_POINTS = 200
_MAX_CALLS = 30


@dataclass
class Point:
    x: float
    y: float
    label: str
    size: str
    over: bool


@dataclass
class MemoryPlot:
    """A chart in SVG coordinates, where y grows downwards."""

    points: list[Point]
    bound_y: float
    ticks: list[tuple[float, str]]

    width = 720
    height = 230
    left = 76
    right = 704
    top = 12
    bottom = 200


@dataclass
class Lane:
    """One rank's last collectives. `odd` holds those that some other rank has not issued alike."""

    rank: int
    state: str
    calls: list[str]
    odd: set[str]
    #: The empty rows that line this list up with the others.
    indent: int


def plot_memory(chart: MemoryChart) -> MemoryPlot:
    plot = MemoryPlot
    low = min(0, chart.bound, *chart.values)
    high = max(1, chart.bound, *chart.values)

    def y_of(size: float) -> float:
        return round(plot.bottom - (plot.bottom - plot.top) * (size - low) / ((high - low) * 1.1), 1)

    points = [
        Point(
            x=round(plot.left + (plot.right - plot.left) * index / max(1, len(chart.values) - 1), 1),
            y=y_of(chart.values[index]),
            label=one_line(chart.labels[index], 48) if index < len(chart.labels) else str(index),
            size=describe_bytes(chart.values[index]),
            over=chart.values[index] > chart.bound,
        )
        for index in _peaks(chart.values)
    ]
    ticks = [(y_of(size), describe_bytes(size)) for size in (low, (low + high) / 2, high)]
    return MemoryPlot(points, y_of(chart.bound), ticks)


def collective_lanes(case: CaseResult) -> list[Lane]:
    ranks = sorted(case.ranks, key=lambda rank: rank.rank)
    calls = [rank.collectives[-_MAX_CALLS:] for rank in ranks]
    shared = set(calls[0]).intersection(*calls)
    firsts = [next((index for index, call in enumerate(own) if call in shared), 0) for own in calls]
    # A rank that is behind still lists calls that have dropped off the others' lists; those are not odd.
    return [
        Lane(
            rank.rank,
            rank.state,
            own,
            odd=set(own[first - min(firsts) :]) - shared,
            indent=max(firsts) - first,
        )
        for rank, own, first in zip(ranks, calls, firsts, strict=True)
    ]


def _peaks(values: list[int]) -> list[int]:
    """The indices to draw: all of a short series, else the highest of each stretch, so no peak is lost."""
    stretch = -(-len(values) // _MAX_POINTS)
    return [
        max(range(start, min(start + stretch, len(values))), key=values.__getitem__)
        for start in range(0, len(values), stretch)
    ]
