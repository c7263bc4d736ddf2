"""One restart: the state of a run when it was stopped, against the state that the next one starts with."""

import math
from dataclasses import dataclass

from fsdp_conformance.check.invariants import name_some
from fsdp_conformance.check.journal import AVERAGE, Exported, Loaded, Part, Sketch, State
from fsdp_conformance.check.records import Blame, Finding, Run
from fsdp_conformance.check.rules import Rule

_REMEDIES = {
    Part.WEIGHTS: "Save every parameter in full precision, and load it into the sharded model after any "
    "initialisation. With `strict=False`, keys that do not match are dropped silently.",
    Part.OPTIMIZER: "Save and load it with `get_optimizer_state_dict` and `set_optimizer_state_dict`. A new "
    "optimizer's own `state_dict()` is empty, so a distributed checkpoint loads nothing into it.",
    Part.SCALER: "Save `scaler.state_dict()`, and load it.",
    Part.BUFFERS: "Save and load the whole state dict, not only the parameters.",
    Part.COPY: "Save and load it too, with its counters. Make a frozen copy before the checkpoint is loaded.",
}
#: Buffers may be cast for the forward.
_ROUNDING = 0.02


def step_resumed_at(before: Run, resumed: Run, *, was_resumed: bool) -> int:
    """The step of `before` that had the weights with which `resumed` starts, or 0."""
    first = [log.entries(State)[:1] for log in resumed.logs]
    if not all(first):
        return 0
    ours = [own[0].parts[Part.WEIGHTS] for own in first]
    # A run that has been resumed began with a checkpoint's weights too.
    for step in sorted({e.step for e in before.entries(State) if e.step > 1 or was_resumed}, reverse=True):
        theirs = [each.parts[Part.WEIGHTS] for each in before.entries(State) if each.step == step]
        if len(theirs) == len(before.logs) and not _differing(theirs, ours):
            return step
    return 0


@dataclass(frozen=True)
class Restart:
    before: Run
    resumed: Run
    #: The step that comes next as `before` counts, and how many steps came before that run.
    own_step: int
    offset: int
    loads: list[Loaded]
    #: Completes "Resumed ...".
    how: str

    @property
    def step(self) -> int:
        return self.offset + self.own_step

    @property
    def exports(self) -> list[Exported]:
        return [each for each in self.before.entries(Exported) if each.step == self.own_step]

    def sentence(self, what: str) -> str:
        return f"Resumed{self.how} from the checkpoint of step {self.step - 1}, {what}"

    def finding(self, what: str, remedy: str, ranks: tuple[int, ...] = ()) -> Finding:
        exports = sorted(self.exports, key=lambda each: not each.has_optimizer_state)
        places = {"saved": [e.line for e in exports if e.tensors], "loaded": [e.line for e in self.loads]}
        named = {verb: list(dict.fromkeys(filter(None, found))) for verb, found in places.items()}
        where = " and ".join(f"{verb} at {name_some(found)}" for verb, found in named.items() if found)
        what = self.sentence(what) + f" The checkpoint is {where}." * bool(where)
        line = next(iter(named["loaded"] + named["saved"]), "")
        ranks = ranks or tuple(range(len(self.resumed.logs)))
        return Finding(Rule.RESUME, Blame.SCRIPT, what, remedy, self.step, ranks, line)

    def lost_state(self) -> Finding | None:
        theirs = [each for each in self.before.entries(State) if each.step == self.own_step]
        ours = [each for each in self.resumed.entries(State) if each.step == 1]
        if len(theirs) < len(self.before.logs) or len(ours) < len(self.resumed.logs):
            return None
        lost = {}
        for part in Part:
            old, new = ([each.parts[part] for each in states] for states in (theirs, ours))
            old = self._kept_up(old) if part is Part.COPY else old
            if part is Part.BUFFERS:
                names = _unknown_buffers(old, new)
            else:
                names = _differing(old, new, must_exist=part is Part.OPTIMIZER)
            if names := [name for name in names if part is not Part.COPY or self._matters(name)]:
                lost[part] = f"{part.value} ({name_some(names)} {_fate(names, old, new)})"
        if not lost:
            return None
        return self.finding(f"the run has lost {' and '.join(lost.values())}.", _REMEDIES[next(iter(lost))])

    def _kept_up(self, copies: list[dict[str, Sketch]]) -> list[dict[str, Sketch]]:
        """Without the idle copies of other ranks, where one rank keeps the average."""
        firsts = [log.entries(State)[0].parts[Part.COPY] for log in self.before.logs]
        moved = [
            {n for n, s in own.items() if first.get(n) != s}
            for own, first in zip(copies, firsts, strict=True)
        ]
        anywhere = set[str]().union(*moved)
        return [
            {name: sketch for name, sketch in own.items() if name in mine or name not in anywhere}
            for own, mine in zip(copies, moved, strict=True)
        ]

    def _matters(self, name: str) -> bool:
        """A copy that only serves an evaluation, or a leftover in a variable, may well differ."""
        running, is_scalar = set(), False
        for log in self.resumed.logs:
            first, *later = log.entries(State)[:2]
            copies = first.parts[Part.COPY]
            if name in first.in_use:
                return True
            is_scalar |= name in copies and copies[name].numel == 1
            for then in (each.parts[Part.COPY] for each in later):
                running |= {key for key, s in copies.items() if s.numel > 1 and then.get(key, s) != s}
        # An average that is updated only now and then is known by its name.
        return name in running or (bool(AVERAGE.search(name)) and (is_scalar or not running))


def _differing(
    old: list[dict[str, Sketch]], new: list[dict[str, Sketch]], must_exist: bool = False
) -> list[str]:
    """Each list has one item for each rank."""
    found = []
    for name in dict.fromkeys(name for each in old for name in each):
        theirs, ours = ([each.get(name) for each in side] for side in (old, new))
        if len(old) != len(new):
            pairs = ((a, b) for a in _totals(theirs) for b in _totals(ours))
            differs = not any(math.isclose(a, b, rel_tol=1e-9) for a, b in pairs) and (
                must_exist or any(ours)
            )
        else:
            # A unit may be unsharded in one run just now, and sharded in the other.
            differs = any(
                (a.numel == b.numel and a.digest != b.digest) if b else must_exist
                for a, b in zip(theirs, ours, strict=True)
                if a
            )
        found += [name] * differs
    return found


def _totals(sketches: list[Sketch | None]) -> set[float]:
    """The sum of squares of the full tensor, if the ranks hold shards of it, or copies, or both."""
    held = [each for each in sketches if each]
    return {sum(each.squares for each in held), sum(each.squares for each in set(held))}


def _unknown_buffers(old: list[dict[str, Sketch]], new: list[dict[str, Sketch]]) -> list[str]:
    """Ranks keep statistics of their own, and a checkpoint has one rank's."""
    return list(
        dict.fromkeys(
            name
            for own in new
            for name, sketch in own.items()
            if (theirs := [each[name].squares for each in old if name in each])
            and not any(math.isclose(sketch.squares, each, rel_tol=_ROUNDING) for each in theirs)
        )
    )


def _fate(names: list[str], old: list[dict[str, Sketch]], new: list[dict[str, Sketch]]) -> str:
    name = next((name for name in names if any(e[name].numel > 1 for e in old if name in e)), names[0])
    theirs, ours = ([each[name] for each in side if name in each] for side in (old, new))
    if not any(each.squares for each in ours):
        return "start from nothing"
    if len(set(ours)) == 1 < len(set(theirs)) and ours[0] in theirs:
        return "are one rank's on all ranks"
    if ours[0].numel == 1:
        return f"is {math.sqrt(ours[0].squares):g} in place of {math.sqrt(theirs[0].squares):g}"
    return "differ"
