"""Runs the race checker over the whole script, and turns its first race into a finding."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fsdp_conformance import sim
from fsdp_conformance.check.rank import lines
from fsdp_conformance.check.records import Blame, Evidence, Finding
from fsdp_conformance.check.rules import Rule


@contextmanager
def watch_races(rank: int, step: Callable[[], int], send: Callable[[object], None]) -> Iterator[None]:
    with sim.record_races(step) as report:
        yield
    if report.accesses:
        send(Evidence.TRACED_DEVICE)
    if not report.races:
        return
    race = min(report.races, key=lambda race: not _script_line(race))
    *problem, remedy = lines.shorten(str(race)).splitlines()
    line = _script_line(race)
    if not line:
        remedy = "Both operations are the engine's, or PyTorch's on its behalf. Report it to its authors."
    what = "\n".join([f"A race between streams; {problem[0]}", *problem[1:]])
    send(
        Finding(Rule.RACES, Blame.SCRIPT if line else Blame.ENGINE, what, remedy, race.moment, (rank,), line)
    )


def _script_line(race: sim.Race) -> str:
    """Where the script has a part in the race. The engine answers for its own streams."""
    operations = (race.first, race.second)
    places = [operation.source.rpartition(" in ")[0].rpartition(":") for operation in operations]
    if any(lines.is_engine(path) for path, _, _ in places) and not any(
        "default" not in operation.stream and lines.choose_line([(path, 0)]) and number.isdecimal()
        for operation, (path, _, number) in zip(operations, places, strict=True)
    ):
        return ""
    return lines.choose_line((path, int(number)) for path, _, number in places if number.isdecimal())
