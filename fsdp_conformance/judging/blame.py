"""Decides from an exception's traceback whose fault it is."""

import re
import traceback
import unittest
from bdb import BdbQuit
from collections.abc import Sequence
from pathlib import Path
from traceback import FrameSummary

import _pytest
import expecttest
import torch

from fsdp_conformance.imports.locations import PACKAGE
from fsdp_conformance.judging.attempt import COULD_NOT_START, Raised
from fsdp_conformance.judging.operators import describe_missing_operator
from fsdp_conformance.judging.origin import Origin, is_harness, is_slip, origin_of, reads_freed_storage
from fsdp_conformance.observe.trail import trail_of
from fsdp_conformance.observe.writers import is_engine
from fsdp_conformance.report.text import MAX_TEXT, clip
from fsdp_conformance.sim.source_lines import is_plumbing
from fsdp_conformance.spec.errors import (
    HarnessError,
    LoudMismatch,
    Mismatch,
    NotRun,
    SetupError,
    Unsupported,
    type_name,
)
from fsdp_conformance.spec.features import Feature
from fsdp_conformance.spec.verdicts import Verdict
from fsdp_conformance.trial.phases import Phase, phase_of
from fsdp_conformance.trial.rank import Rank

_ORACLE = str(PACKAGE / "oracle" / "plain.py")
_UNITTEST = str(Path(unittest.__file__).parent)
_PLUMBING = (_UNITTEST, *(str(PACKAGE / name) for name in ("ranks", "authoring/testcase", "authoring/marks")))
_PEER_GONE = re.compile(r"Connection (reset|closed) by peer|Broken pipe|Failed to recv|remote process exited")
_PEER_LATE = re.compile(r"Timed out waiting|wait timeout after|Watchdog caught collective operation timeout")
#: NCCL's names for faults of the machine, the network and itself. Its others blame the caller.
_BACKEND_BROKE = re.compile(r"nccl(SystemError|InternalError)")
_ASSERTING = (
    _UNITTEST,
    *(str(Path(module.__file__ or "").parent) for module in (torch.testing, expecttest, _pytest)),
)
_PYTEST_OUTCOMES = ("Skipped", "XFailed")


def blame(rank: Rank, error: BaseException, subtest: str = "") -> Raised:
    frames = from_case_on(traceback.extract_tb(error.__traceback__))
    text = _text_of(error)
    files, origin = [frame.filename for frame in frames], origin_of(error, rank.adapter)
    verdict = _verdict(error, files, origin)
    is_check = isinstance(error, Mismatch) or (
        origin is Origin.ELSEWHERE and _is_cases_assertion(error, files)
    )
    by_implementation = verdict is Verdict.FAIL and origin is Origin.IMPLEMENTATION and not is_check
    by_transport = isinstance(error, RuntimeError) and bool(
        _PEER_GONE.search(text) or _PEER_LATE.search(text)
    )
    if by_transport:
        verdict = Verdict.TIMEOUT if _PEER_LATE.search(text) else Verdict.FAIL
    speaks_for_itself = isinstance(error, Mismatch | HarnessError | SetupError) or not verdict.is_failure
    summary = text if speaks_for_itself else f"{type(error).__name__}: {text}"
    summary = describe_missing_operator(error, text, frames) or summary
    inner, inner_frames = (error, frames) if speaks_for_itself or is_check else _unwrapped(error, frames)
    if inner is not error:
        summary = f"{type(inner).__name__}: {_text_of(inner)}\nIt was passed on as {summary}"
    return Raised(
        rank.index,
        verdict,
        f"{subtest} {summary}" if subtest else summary,
        _format(error, frames) if verdict.is_failure else "",
        by_implementation=by_implementation and not by_transport,
        by_transport=by_transport,
        missing_features=_missing_features(rank, error) if isinstance(error, Unsupported) else (),
        difference=error.difference if isinstance(error, Mismatch) else None,
        declared=by_implementation and any(refusal.matches(error) for refusal in rank.adapter.refusals),
        is_slip=is_slip(error) or reads_freed_storage(inner),
        phase=phase_of(error),
        silent=is_check and not isinstance(error, LoudMismatch),
        types=tuple(map(type_name, type(error).__mro__)),
        where="" if speaks_for_itself or is_check else engine_line(inner_frames),
        trail=trail_of(inner),
    )


def _unwrapped(error: BaseException, frames: list[FrameSummary]) -> tuple[BaseException, list[FrameSummary]]:
    """The model's or engine's exception, if a caller such as a pipeline's stage raised another from it."""
    if (cause := error.__cause__) is None or any(is_engine(f.filename, frames[0].filename) for f in frames):
        return error, frames
    below = traceback.extract_tb(cause.__traceback__)
    return (error, frames) if all(is_plumbing(f.filename) for f in below) else (cause, [*frames, *below])


def engine_line(frames: Sequence[FrameSummary]) -> str:
    """The first frame is the case's. PyTorch's checkpoints and DTensors count where no engine was called."""
    found = [frame for frame in frames if is_engine(frame.filename, frames[0].filename)]
    found = found or [frame for frame in frames if "/torch/distributed/" in frame.filename]
    return f"{found[-1].filename}:{found[-1].lineno} in {found[-1].name}" if found else ""


def setup_failure(rank: int, error: BaseException) -> Raised:
    frames = traceback.extract_tb(error.__traceback__)
    return Raised(rank, Verdict.ERROR, f"{COULD_NOT_START}: {_text_of(error)}", _format(error, frames))


def from_case_on(frames: Sequence[FrameSummary]) -> list[FrameSummary]:
    """`frames` without those that only lead up to the test method."""
    starts = [i for i, frame in enumerate(frames) if frame.filename.startswith(_UNITTEST)]
    rest = list(frames[starts[0] :] if starts else frames)
    while len(rest) > 1 and (rest[0].filename.startswith(_PLUMBING) or rest[0].name == "standalone_func"):
        del rest[0]
    return rest


def _verdict(error: BaseException, files: list[str], origin: Origin) -> Verdict:
    if isinstance(error, Unsupported):
        return Verdict.UNSUPPORTED
    if isinstance(error, NotRun | unittest.SkipTest) or type(error).__name__ in _PYTEST_OUTCOMES:
        return Verdict.NOT_RUN
    if isinstance(error, BdbQuit):
        return Verdict.ERROR
    if isinstance(error, SystemExit | KeyboardInterrupt):
        return Verdict.CRASH
    if isinstance(error, HarnessError | SetupError) or _ORACLE in files:
        return Verdict.ERROR
    if isinstance(error, RuntimeError) and _BACKEND_BROKE.search(_text_of(error)):
        return Verdict.ERROR
    if isinstance(error, Mismatch) or origin is Origin.IMPLEMENTATION:
        return Verdict.FAIL
    in_harness = files[-1:] != files[:1] and all(map(is_harness, files[1:]))
    harness_bug = in_harness and not isinstance(error, AssertionError)
    return Verdict.ERROR if origin is Origin.ADAPTER or harness_bug else Verdict.FAIL


def _is_cases_assertion(error: BaseException, files: list[str]) -> bool:
    """As opposed to one inside an implementation whose API the case called."""
    if not isinstance(error, AssertionError) and type(error).__name__ != "Failed":  # pytest.fail
        return False
    return files[-1] == files[0] or files[-1].startswith(_ASSERTING) or is_harness(files[-1])


def _missing_features(rank: Rank, error: Unsupported) -> tuple[str, ...]:
    """Only what the case asked for excuses it. An adapter could name anything, and so skip `core`."""
    asked = rank.notes.features - ({Feature.FULL_GRADS.value} if phase_of(error) is Phase.READING else set())
    return tuple(str(name) for name in error.features if str(name) in asked)


def _text_of(error: BaseException) -> str:
    try:
        return clip(str(error), MAX_TEXT)
    except Exception:
        return "(its message cannot be printed)"


def _format(error: BaseException, frames: Sequence[FrameSummary]) -> str:
    described = traceback.TracebackException.from_exception(error)
    described.stack = traceback.StackSummary.from_list(frames)
    return clip("".join(described.format()), MAX_TEXT)
