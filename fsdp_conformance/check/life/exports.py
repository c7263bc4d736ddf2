"""The rule `exports`: what the script puts in its files, against the weights that its ranks have trained."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy
import torch

from fsdp_conformance.check.invariants import name_some
from fsdp_conformance.check.journal import (
    AVERAGE,
    Evaluated,
    Exported,
    Loaded,
    Samples,
    SavedTensor,
    Swallowed,
)
from fsdp_conformance.check.life.history import History, equal, rounded
from fsdp_conformance.check.life.leftovers import check_leftovers, unseen_exports
from fsdp_conformance.check.rank.models import plain_name
from fsdp_conformance.check.records import Blame, Finding, Note, Run, Unchecked
from fsdp_conformance.check.rules import Rule, Waivers
from fsdp_conformance.report.text import count, name_ranks

_GATHER = (
    "Take the state dict right before the save, from the sharded model and on every rank, as with "
    "`get_model_state_dict` and `full_state_dict=True`."
)
_UPDATE_AVERAGE = (
    "Shard the average like the model, keep it in float32, and update it from the model's current parameters "
    "after each step. Wrappers change the names of parameters, and replace the parameters themselves."
)
_MERGE = (
    "Save the adapters too, or merge them into gathered copies of the weights. An assignment to the `.data` "
    "of a sharded parameter does not reach its shards."
)
_REFERENCE = re.compile(r"(?i)(?<![a-z])(ref|teacher|target|init|base|frozen|old|orig(?!_mod))")
#: Of a script that saves all the time, the first and the last few steps with a save are compared.
_JUDGED_STEPS = 4
#: An average must have had the time to move, and by more than this many roundings.
_STEPS_FOR_AVERAGE, _ROUNDINGS = 3, 64


@dataclass
class _Copy:
    """The tensors in one file that are named like one model's parameters, by the parameters' names."""

    rank: int
    export: Exported
    label: str
    tensors: list[tuple[str, SavedTensor]]

    @property
    def is_average(self) -> bool:
        return bool(AVERAGE.search(self.label))

    def finding(self, what: str, remedy: str) -> Finding:
        return _finding(self.export, (self.rank,), what, remedy)


def _finding(export: Exported, ranks: tuple[int, ...], what: str, remedy: str) -> Finding:
    file = os.path.basename(export.path) or "The file"
    return Finding(Rule.EXPORTS, Blame.SCRIPT, f"{file} {what}", remedy, export.step, ranks, export.line)


def check_exports(run: Run, waivers: Waivers) -> Iterator[Finding | Unchecked | Note]:
    exports = [(log.rank, each) for log in run.logs for each in log.entries(Exported)]
    unseen = [(0, each) for each in unseen_exports(run)]
    yield from _swallowed(run)
    yield from check_leftovers(run)
    if not unseen and not any(log.saves for log in run.logs):
        why = "the script saved no weights"
        yield Unchecked((Rule.EXPORTS,), f"{why} before it was cut short" if run.is_unfinished else why)
        return
    judge = _Judge(run, waivers, exports + unseen)
    yield from judge.findings()
    if not judge.has_compared:
        yield Unchecked((Rule.EXPORTS,), "no saved tensor has the name or the values of a trained parameter")


def _swallowed(run: Run) -> Iterator[Finding]:
    ran = {each.line for log in run.logs for each in log.landmarks if each.has_run}
    for log in run.logs:
        for each in (each for each in log.entries(Swallowed) if each.save not in ran):
            what = f"The save at {each.save} never happens: the script catches {each.error}, and goes on."
            remedy = "Cure that error, and let a save that fails end the run."
            yield Finding(Rule.EXPORTS, Blame.SCRIPT, what, remedy, run.step_count, (log.rank,), each.line)


class _Judge:
    def __init__(self, run: Run, waivers: Waivers, exports: list[tuple[int, Exported]]) -> None:
        self._run, self._waivers, self._history = run, waivers, History(run)
        self._exports = [(rank, each) for rank, each in exports if each.step <= self._history.steps + 1]
        steps = sorted({each.step for _, each in self._exports if each.tensors})
        self._judged = {*steps[:_JUDGED_STEPS], *steps[-_JUDGED_STEPS:]}
        #: A script may keep the weights of such a step, as its best, and write them later.
        self._kept_steps = {each.step - 1 for each in run.entries(Evaluated)} | {step - 1 for step in steps}
        self._kept_steps -= {0}
        self._steps_of_line: dict[str, set[int]] = defaultdict(set)
        for _, each in self._exports:
            self._steps_of_line[each.line].add(each.step)
        self._named = cache(self._find_names)
        self.has_compared = False

    def findings(self) -> Iterator[Finding | Note]:
        judged = [(rank, each) for rank, each in self._exports if each.step in self._judged]
        copies = [copy for rank, each in judged for copy in self._copies(rank, each)]
        yield from self._shared_files(judged, copies)
        for copy in copies:
            yield from self._form(copy)
            # A reference model is saved beside the one that trains.
            beside = [each for each in copies if each.export is copy.export or _REFERENCE.search(copy.label)]
            yield from self._average(copy) if copy.is_average else self._values(copy, beside)
        yield from self._missing([each for _, each in judged], copies)

    def _find_names(self, key: str, numel: int) -> list[tuple[str, str]]:
        """The parameters that a key may stand for, each with what the key has before its name."""
        key, history, found = _bare(key), self._history, []
        for alias in (*history.parameters, *history.aliases):
            name, bare = history.aliases.get(alias, alias), _bare(re.sub(r"^model\d+\.", "", alias))
            if history.parameters[name].numel == numel and not self._waivers.cover(Rule.EXPORTS, name):
                if f".{key}".endswith(f".{bare}"):
                    found.append((name, key.removesuffix(bare)))
                elif bare.endswith(f".{key}") and "." in key:
                    found.append((name, "the submodule"))
        # "0.weight" also ends "blocks.0.weight".
        return [each for each in found if not each[1]] or found

    def _copies(self, rank: int, export: Exported) -> Iterator[_Copy]:
        groups: dict[str, list[tuple[str, SavedTensor]]] = defaultdict(list)
        for tensor in export.tensors:
            if names := self._named(tensor.key, math.prod(tensor.shape)):
                name, prefix = min(names, key=lambda each: self._distance(each[0], tensor, export))
                groups[f"{tensor.container} {prefix}"].append((name, tensor))
        file = os.path.basename(export.path)
        yield from (_Copy(rank, export, f"{file} {label}", tensors) for label, tensors in groups.items())

    def _distance(self, name: str, tensor: SavedTensor, export: Exported) -> float:
        return float(numpy.nansum(abs(self._history.of(name)[export.step - 1] - tensor.samples)))

    def _steps_with(self, name: str, tensor: SavedTensor, export: Exported) -> set[int]:
        """After which steps the parameter had the saved values, in some precision that it is gathered in."""
        rows = self._history.of(name)[: export.step]
        fits = (equal(rounded(rows, d), tensor.samples).all(1) for d in {tensor.dtype, "bfloat16", "float16"})
        return set(numpy.flatnonzero(sum(fits) * ~numpy.isnan(rows).all(1)).tolist())

    def _has_moved(self, name: str, tensor: SavedTensor, export: Exported) -> bool:
        rows = rounded(self._history.of(name)[[0, export.step - 1]], tensor.dtype)
        return not (equal(*rows) | numpy.isnan(tensor.samples)).all()

    def _shared_files(self, judged: list[tuple[int, Exported]], copies: list[_Copy]) -> Iterator[Finding]:
        for export in (copy.export for copy in copies if copy.export.path and not copy.export.is_distributed):
            place = export.step, export.path, export.node  # another node may have a disk of its own
            writers = {rank: each for rank, each in judged if (each.step, each.path, each.node) == place}
            if len(writers) > 1:
                empty = [rank for rank, each in writers.items() if not each.tensors]
                risk = f"{name_ranks(empty)} with no weights" if empty else "which can leave it corrupt"
                what = f"is written by {name_ranks(list(writers))} at once, {risk}."
                yield _finding(
                    export, tuple(writers), what, "Gather on every rank, and write on rank 0 alone."
                )

    def _form(self, copy: _Copy) -> Iterator[Finding]:
        shapes = {name: self._history.parameters[name].shape or () for name, _ in copy.tensors}
        if flat := [each.key for name, each in copy.tensors if len(each.shape) == 1 < len(shapes[name])]:
            yield copy.finding(f"holds {name_some(flat)} flattened, which the model cannot load.", _GATHER)
        if broken := [each.key for _, each in copy.tensors if not each.is_finite]:
            yield copy.finding(f"holds NaN or infinity in {name_some(broken)}.", _GATHER)
        wrapped = [each.key for _, each in copy.tensors if plain_name("", each.key) != each.key]
        if wrapped and not self._is_in_checkpoint(copy.export):
            yield copy.finding(
                f"has the names of wrappers in its keys, such as {wrapped[0]}. The plain model does not load "
                "them, and with `strict=False` it silently keeps its own weights.",
                "Take the keys from `get_model_state_dict`, or from the model inside `torch.compile`.",
            )

    def _is_in_checkpoint(self, export: Exported) -> bool:
        """The script loads those itself, into the same wrappers."""
        return export.is_distributed or any(
            self._steps_of_line[each.line] == self._steps_of_line[export.line]
            and os.path.dirname(each.path) == os.path.dirname(export.path)
            and each.has_optimizer_state
            for _, each in self._exports
            if each.step == export.step
        )

    def _values(self, copy: _Copy, beside: list[_Copy]) -> Iterator[Finding]:
        export, now = copy.export, copy.export.step - 1
        trained = [(name, each) for name, each in copy.tensors if self._has_moved(name, each, export)]
        steps = {each.key: self._steps_with(name, each, export) for name, each in trained}
        current = [key for key, when in steps.items() if now in when]
        rest = [(name, each) for name, each in trained if each.key not in current]
        self.has_compared |= any(steps.values())
        if not (rest := [(name, each) for name, each in rest if name not in export.edited]):
            return
        keys, common = name_some([each.key for _, each in rest]), set.intersection(*steps.values())
        if common:
            is_kept = common & self._kept_steps or export.is_in_background or "best" in copy.label.lower()
            is_second = any(other is not copy and self._holds_newer(other, rest[0][0]) for other in beside)
            if not is_second and (0 in common or not is_kept):
                age = f"step {max(common)}" if max(common) else "before training"
                yield copy.finding(
                    f"holds stale weights after step {now}: {keys} are those of {age}.", _GATHER
                )
        elif halves := [each.key for name, each in rest if self._is_partly_current(name, each, now)]:
            yield copy.finding(f"holds the trained values in only a part of {name_some(halves)}.", _GATHER)
        elif current and not export.is_in_background:
            name, first = rest[0]
            when = steps[first.key]
            # Layers may be converted or merged for the export, but one parameter has one value.
            is_tied = any(other == name and each.key in current for other, each in trained)
            if when or is_tied or not numpy.nansum(abs(first.samples)):
                age = (
                    f"those of step {max(when)}" if when - {0} else "untrained" if when else "something else"
                )
                what = f"has the weights of step {now}, but {keys} are {age}."
                yield copy.finding(what + " They are tied to weights that are current." * is_tied, _GATHER)

    def _holds_newer(self, copy: _Copy, wanted: str) -> bool:
        tensors = (each for name, each in copy.tensors if name == wanted)
        return any(copy.export.step - 1 in self._steps_with(wanted, each, copy.export) for each in tensors)

    def _is_partly_current(self, name: str, tensor: SavedTensor, now: int) -> bool:
        """One rank's shard is right and another's is old or empty. A permutation is neither."""
        rows = rounded(self._history.of(name)[: now + 1], tensor.dtype)
        is_new = (rows[-1] == tensor.samples) & (rows[-1] != rows[0])
        is_old = (rows[:-1] == tensor.samples).any(0) | (tensor.samples == 0)
        is_old &= rows[-1] != tensor.samples
        return bool(min(is_new.sum(), is_old.sum()) >= 4 and (is_old | equal(rows[-1], tensor.samples)).all())

    def _average(self, copy: _Copy) -> Iterator[Finding | Note]:
        export = copy.export
        trained = [(name, each) for name, each in copy.tensors if self._has_moved(name, each, export)]
        if not trained or export.step <= _STEPS_FOR_AVERAGE:
            return
        self.has_compared = True
        rows = {each.key: self._history.of(name)[: export.step] for name, each in trained}
        outside = [each.key for _, each in trained if _lies_outside(each, rows[each.key])]
        if outside and not self._run.entries(Loaded):  # an average that was loaded is older than this run
            what = f"holds an average of the weights, but {name_some(outside)} lie outside all their values."
            yield copy.finding(what, _UPDATE_AVERAGE)
        # An average may start late, so only the last one counts.
        if self._run.is_unfinished or export.step < max(self._judged):
            return
        if stuck := _stuck([(each, rows[each.key]) for _, each in trained]):
            what = (
                f"holds an average in which {name_some(stuck)} are still the initial weights, after "
                f"{count(export.step - 1, 'step')}."
            )
            # Rounding for the export can hide how far a slow average has moved.
            if any(each.dtype in ("float32", "float64") for each in export.tensors):
                yield copy.finding(what, _UPDATE_AVERAGE)
            else:
                yield Note(Rule.EXPORTS, copy.finding(what, "").what)

    def _missing(self, exports: list[Exported], copies: list[_Copy]) -> Iterator[Finding]:
        history = self._history
        present = {name for copy in copies for name, _ in copy.tensors}
        # A frozen weight that has changed has had an adapter merged into it.
        merges = {name for name in history.frozen if not _model_of(name)}
        known = {_bare(re.sub(r"^model\d+\.", "", name)) for name in history.others - merges}
        is_converted = False
        for export in (each for each in exports if not each.has_optimizer_state):
            for tensor in export.tensors:
                numel, key = math.prod(tensor.shape), _bare(tensor.key)
                is_known = self._named(tensor.key, numel) or any(map(f".{key}".endswith, known))
                if not is_known and not history.is_frozen_weight(tensor):
                    same = (name for name, each in history.parameters.items() if each.numel == numel)
                    equals = {n for n in same if export.step - 1 in self._steps_with(n, tensor, export)}
                    present, is_converted = present | equals, is_converted or not equals
                    self.has_compared |= bool(equals)
        whole = [copy for copy in copies if not copy.label.endswith("the submodule")]
        if not is_converted and (unmerged := self._only_frozen(exports, copies)):
            what = "holds the frozen weights as they were before training, and nothing that was trained."
            yield _finding(unmerged, (0,), what, _MERGE)
        if is_converted or not whole:
            return
        last = max(whole, key=lambda copy: (copy.export.step, not self._is_in_checkpoint(copy.export)))
        if not self._is_in_checkpoint(last.export):  # the last export has to do without the checkpoints
            latest = [copy for copy in copies if copy.export.step == last.export.step]
            present -= {name for copy in copies for name, _ in copy.tensors}
            present |= {
                n for copy in latest if not self._is_in_checkpoint(copy.export) for n, _ in copy.tensors
            }
        model = _model_of(last.tensors[0][0])
        if absent := [
            name
            for name in history.parameters
            if name not in present
            and _model_of(name) == model
            and not self._waivers.cover(Rule.EXPORTS, name)
            if history.parameters[name].shape  # it is in the model
            if not equal(*history.of(name)[[0, last.export.step - 1]]).all()
        ]:
            remedy = f"Save them too. If they serve only in training, give `--waive 'exports:{absent[0]}'`."
            remedy = _MERGE if "lora" in absent[0].lower() else remedy
            yield last.finding(f"lacks {name_some(absent)}, which the run has trained.", remedy)

    def _only_frozen(self, exports: list[Exported], copies: list[_Copy]) -> Exported | None:
        """The last export, if it and those beside it have no trained tensor."""
        last = max((each for each in exports if each.tensors), key=lambda each: each.step, default=None)
        if (
            last is None
            or last.step < 2
            or last.has_optimizer_state
            or _REFERENCE.search(os.path.basename(last.path))
        ):
            return None
        beside = (copy for copy in copies if copy.export.step == last.step)
        if any(not self._is_in_checkpoint(copy.export) for copy in beside):
            return None
        weights = [each for each in last.tensors if len(each.shape) > 1]
        return last if weights and all(map(self._history.is_frozen_weight, weights)) else None


def _bare(key: str) -> str:
    """PEFT leaves the adapter's name out of its files."""
    return plain_name("", key).replace(".default.", ".")


def _model_of(name: str) -> str:
    return "".join(re.findall(r"^model\d+\.", name))


def _lies_outside(tensor: SavedTensor, rows: Samples) -> bool:
    low, high = rows.min(0), rows.max(0)
    slack = high - low + _ROUNDINGS * torch.finfo(getattr(torch, tensor.dtype)).eps * abs(rows).max(0)
    slack += 1e-2 * abs(rows).max(0)  # it may be updated from gathered weights in 16 bits
    return bool(((tensor.samples < low - slack) | (tensor.samples > high + slack)).sum() >= 4)


def _stuck(pairs: list[tuple[SavedTensor, Samples]]) -> list[str]:
    """Those that have not moved, though the pace of the others would have shown."""
    still = {each.key for each, rows in pairs if equal(rounded(rows[0], each.dtype), each.samples).all()}
    paces = [
        numpy.nansum(abs(each.samples - rows[0])) / numpy.nansum(abs(rows[-1] - rows[0]))
        for each, rows in pairs
        if each.key not in still
    ]
    pace, rounding = numpy.median(paces or [1.0]), _ROUNDINGS * torch.finfo(torch.float32).eps
    return [
        each.key
        for each, rows in pairs
        if each.key in still and (pace * abs(rows[-1] - rows[0]) > rounding * abs(rows[0])).any()
    ]
