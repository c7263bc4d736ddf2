"""Writes the check with which a script ends, in the place of the harness's check that failed."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fsdp_conformance.authoring.bases import FSDPTest
from fsdp_conformance.authoring.testcase import RankTestCase
from fsdp_conformance.judging.blame import blame
from fsdp_conformance.oracle.comparison import Comparison
from fsdp_conformance.oracle.tolerance import rms
from fsdp_conformance.programs import round_trip
from fsdp_conformance.reproduction.journal import VARIABLE, Ending, Kind
from fsdp_conformance.reproduction.recording import scripted
from fsdp_conformance.reproduction.recording.recorder import Recorder
from fsdp_conformance.reproduction.recording.sources import Unwritable
from fsdp_conformance.reproduction.recording.stand_ins import around
from fsdp_conformance.reproduction.recording.variables import holds_tensors
from fsdp_conformance.spec.errors import Mismatch
from fsdp_conformance.spec.verdicts import Verdict
from fsdp_conformance.trial.drive import Drive
from fsdp_conformance.trial.lockstep import Lockstep
from fsdp_conformance.trial.rank import Rank


@dataclass(frozen=True)
class _Check:
    position: int
    #: Empty if the statements up to `position` end with the check already.
    code: str
    figures: tuple[float, ...] = ()
    is_collective: bool = False


def end(recorder: Recorder, rank: Rank, error: BaseException) -> None:
    """Cut off what the case did while the exception passed, and close the journal."""
    with recorder.paused():
        raised = blame(rank, error)
    check = vars(error).get("_fsdp_check") or (_failed_bound(recorder) if raised.silent else None)
    kind, figures = Kind.UNWRITTEN, check.figures if check else ()
    if raised.by_transport:
        kind = Kind.ABANDONED
    elif check:
        kind = Kind.CHECK
        recorder.cut(check.position)
        if check.code:
            recorder.add(check.code, ranks=() if check.is_collective else (rank.index,))
    elif raised.silent and re.match(r"\d+ race", raised.summary):
        kind = Kind.RACE
    elif raised.verdict in (Verdict.FAIL, Verdict.CRASH) and "_fsdp_position" in vars(error):
        kind = Kind.UNWRITTEN if raised.silent else Kind.EXCEPTION
        recorder.cut(vars(error)["_fsdp_position"])
    recorder.journal.note({"traceback": raised.traceback})
    recorder.journal.end(Ending(kind, raised.summary, raised.difference, figures))


def _failed_bound(recorder: Recorder) -> _Check | None:
    if recorder.last_comparison is None:
        return None
    position, opposite, reading = recorder.last_comparison
    later = [each for each in recorder.journal.statements[position:] if not each.is_pure]
    if any(not each.code.endswith(".close()") for each in later):
        return None
    code = f"assert {opposite}, f'the figure is wrong: value={{{reading.code}}}'"
    return _Check(position, code, (float(reading),))


def install_endings(recorder: Recorder) -> None:
    _end_comparisons(recorder)
    _end_lockstep(recorder)
    _end_reads(recorder)
    _end_round_trips(recorder)
    _end_assertions(recorder)


@contextmanager
def _checking(recorder: Recorder, write: Callable[[Any], _Check | None]) -> Iterator[None]:
    """Runs a check unrecorded. The case may catch its failure, so the script's form travels with that."""
    with recorder.paused():
        try:
            yield
        except AssertionError as error:
            with suppress(Unwritable):
                if "_fsdp_check" not in vars(error) and (check := write(error)):
                    vars(error)["_fsdp_check"] = check
            raise


def _comparison(recorder: Recorder, error: Mismatch, got: str, expected: str, right: Tensor) -> _Check:
    assert error.difference is not None
    if not VARIABLE.search(got):
        raise Unwritable("a constant would differ whatever the engine does")
    difference, compare = error.difference, recorder.writer.write(scripted.compare)
    what = f"{difference.what.replace('update of', 'weight')} {difference.tensor}".strip()
    code = f"{compare}({what!r}, {got}, {expected}, tolerance={difference.tolerance:.3g})"
    return _Check(recorder.position(), code, (float(difference.error), rms(right.detach().double())))


def _end_comparisons(recorder: Recorder) -> None:
    writer = recorder.writer

    @around(Comparison, "close", "identical", "same_shapes")
    def compare(real: Any, self: Comparison, what: str, actual: Any, *rest: Any, **options: Any) -> None:
        expected: Mapping[str, Tensor] = rest[1] if real.__name__ == "close" else rest[0]

        def write(error: Mismatch) -> _Check:
            if error.difference is not None:
                got, right = actual[error.difference.tensor], expected[error.difference.tensor]
                return _comparison(recorder, error, writer.write(got), writer.write(right), right)
            if real.__name__ == "same_shapes":
                shapes = {name: tuple(tensor.shape) for name, tensor in expected.items()}
                return _Check(recorder.position(), writer.call(scripted.check_shapes, [actual, shapes], {}))
            name = next(name for name in expected if actual[name].dtype != expected[name].dtype)
            dtype, due = f"{writer.write(actual[name])}.dtype", writer.write(expected[name].dtype)
            return _Check(recorder.position(), f"assert {dtype} == {due}, f'the dtype is wrong: {{{dtype}}}'")

        with _checking(recorder, write):
            real(self, what, actual, *rest, **options)


def _end_lockstep(recorder: Recorder) -> None:
    """The harness compares updates, and fills in zeros. A script compares the tensors themselves."""
    write = recorder.writer.write

    @around(Lockstep, "check_weights", "_check_parameters")
    def check_weights(real: Any, self: Lockstep, state: Mapping[str, Tensor]) -> None:
        def check(error: Mismatch) -> _Check | None:
            if error.difference is None:
                return None
            name, plain = error.difference.tensor, self.exact.model
            expected = f"{write(plain)}.state_dict()[{name!r}]"
            return _comparison(recorder, error, write(state[name]), expected, plain.state_dict()[name])

        with _checking(recorder, check):
            real(self, state)

    @around(Lockstep, "check_gradients")
    def check_gradients(real: Any, self: Lockstep, gradients: Mapping[str, Tensor]) -> None:
        def check(error: Mismatch) -> _Check | None:
            if error.difference is None:
                return None
            name = error.difference.tensor
            right = self.exact.masters[name].grad
            got, expected = f"{write(gradients)}.get({name!r}, 0.0)", "0.0" if right is None else write(right)
            return _comparison(recorder, error, got, expected, torch.zeros(1) if right is None else right)

        with _checking(recorder, check):
            real(self, gradients)

    @around(Lockstep, "follow_step")
    def follow_step(real: Any, self: Lockstep, norm: Any) -> Any:
        step = recorder.position() - 1
        try:
            return real(self, norm)
        except Mismatch as error:
            right = vars(self.exact)["norm"]
            with suppress(Unwritable), recorder.paused():
                got = write(norm) if isinstance(norm, Tensor) else recorder.bind(step, norm, "norm")
                vars(error)["_fsdp_check"] = _comparison(recorder, error, got, write(right), right)
            raise


def _end_reads(recorder: Recorder) -> None:
    writer = recorder.writer

    @around(Drive, "_agreed")
    def agreed(real: Any, self: Drive, method: str, found: Any) -> Any:
        def on_host() -> str:
            return writer.call(scripted.on_host, [found], {})

        def check(error: Mismatch) -> _Check | None:
            if not (match := re.search(r"disagree about '(.*)' in", str(error))):
                return None
            function, members = writer.write(scripted.check_ranks_agree), list(self.layout.members)
            code = f"{function}({match[1]!r}, {on_host()}, {members})"
            return _Check(recorder.position(), code, is_collective=True)

        with _checking(recorder, check):
            state = real(self, method, found)
            on_all_ranks = all(self.rank.exchange(bool(found)))
        if on_all_ranks:
            recorder.derive(state, on_host)
        else:
            first = self.layout.members[0]
            recorder.derive(state, lambda: f"{writer.write(scripted.from_all_ranks)}({on_host()})[{first}]")
        return state


def _end_round_trips(recorder: Recorder) -> None:
    writer = recorder.writer

    @around(round_trip, "forget_what_a_new_one_lacks")
    def forget(real: Any, optimizer: torch.optim.Optimizer) -> None:
        with recorder.paused():
            recorder.add(writer.call(real, [optimizer], {}))
            real(optimizer)

    @around(round_trip, "check_loaded")
    def check_loaded(real: Any, saved: dict[str, object], describe: Any, optimizer: Any, rank: int) -> None:
        def check(_: Mismatch) -> _Check:
            what = round_trip.first_change(saved, describe(optimizer))
            assert what is not None
            got, words = writer.call(describe, [optimizer], {}), f"after the load, {what} is wrong"
            return _Check(
                recorder.position(), f"assert {got}.get({what!r}) == {writer.write(saved[what])}, {words!r}"
            )

        with _checking(recorder, check):
            real(saved, describe, optimizer, rank)


def _end_assertions(recorder: Recorder) -> None:
    writer = recorder.writer

    @around(RankTestCase, "assertEqual")
    def assert_equal(
        real: Any, self: RankTestCase, first: Any, second: Any, *args: Any, **options: Any
    ) -> None:
        def check(_: AssertionError) -> _Check | None:
            if not holds_tensors(first) or not VARIABLE.search(writer.write(first)):
                return None  # Two constants would differ whatever the engine does.
            keywords = {name: options[name] for name in options.keys() & {"rtol", "atol"}}
            keywords |= {"check_device": False, "msg": "the result is wrong"}
            return _Check(
                recorder.position(), writer.call(torch.testing.assert_close, [first, second], keywords)
            )

        with _checking(recorder, check):
            real(self, first, second, *args, **options)

    @around(FSDPTest, "must_raise")
    @contextmanager
    def must_raise(real: Any, self: FSDPTest, what: str) -> Iterator[None]:
        start = recorder.add("None", is_pure=True)
        try:
            with real(self, what):
                yield
        except Mismatch as error:
            recorder.amend(
                start, code=writer.call(scripted.must_raise, [what], {}), opens=True, is_pure=False
            )
            for index, each in enumerate(recorder.journal.statements[start + 1 :], start + 1):
                recorder.journal.put(index, replace(each, depth=each.depth + 1, raised=False))
            vars(error)["_fsdp_check"] = _Check(recorder.position(), "")
            raise
