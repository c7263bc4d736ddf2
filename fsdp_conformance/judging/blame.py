"""Decides from an exception's traceback whose fault it is."""

import inspect
import re
import traceback
import unittest
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from traceback import FrameSummary

from fsdp_conformance.adapters.interface import Adapter, Sharded
from fsdp_conformance.errors import HarnessError, Mismatch, NotRun, SetupError, Unsupported
from fsdp_conformance.judging.attempt import Raised
from fsdp_conformance.locations import PACKAGE
from fsdp_conformance.spec.verdicts import Verdict

_ORACLE = str(PACKAGE / "oracle" / "plain.py")
_UNITTEST = str(Path(unittest.__file__).parent)
_PLUMBING = (_UNITTEST, *(str(PACKAGE / name) for name in ("ranks", "authoring/testcase", "authoring/marks")))
_PEER_GONE = re.compile(r"Connection (reset|closed) by peer|Broken pipe|Failed to recv|remote process exited")
_PEER_LATE = re.compile(r"Timed out waiting|wait timeout after|Watchdog caught collective operation timeout")
_LONGEST_TEXT = 20_000


def blame(rank: int, error: BaseException, adapter: Adapter, subtest: str = "") -> Raised:
    frames = from_case_on(traceback.extract_tb(error.__traceback__))
    text = _text_of(error)
    verdict, by_implementation = _verdict(error, [frame.filename for frame in frames], adapter)
    by_transport = isinstance(error, RuntimeError) and bool(
        _PEER_GONE.search(text) or _PEER_LATE.search(text)
    )
    if by_transport:
        verdict = Verdict.TIMEOUT if _PEER_LATE.search(text) else Verdict.FAIL
    speaks_for_itself = isinstance(error, Mismatch | HarnessError | SetupError) or not verdict.is_failure
    summary = text if speaks_for_itself else f"{type(error).__name__}: {text}"
    return Raised(
        rank,
        verdict,
        f"{subtest} {summary}" if subtest else summary,
        _format(error, frames) if verdict.is_failure else "",
        by_implementation=by_implementation and not by_transport,
        by_transport=by_transport,
        missing_features=error.features if isinstance(error, Unsupported) else (),
        difference=error.difference if isinstance(error, Mismatch) else None,
    )


def setup_failure(rank: int, error: BaseException) -> Raised:
    frames = traceback.extract_tb(error.__traceback__)
    return Raised(rank, Verdict.ERROR, f"the rank could not start: {_text_of(error)}", _format(error, frames))


def from_case_on(frames: Sequence[FrameSummary]) -> list[FrameSummary]:
    """`frames` without those that only lead up to the test method."""
    starts = [i for i, frame in enumerate(frames) if frame.filename.startswith(_UNITTEST)]
    rest = list(frames[starts[0] :] if starts else frames)
    while len(rest) > 1 and (rest[0].filename.startswith(_PLUMBING) or rest[0].name == "standalone_func"):
        del rest[0]
    return rest


def _verdict(error: BaseException, files: list[str], adapter: Adapter) -> tuple[Verdict, bool]:
    """The verdict, and whether the implementation itself raised."""
    if isinstance(error, Unsupported):
        return Verdict.UNSUPPORTED, False
    if isinstance(error, NotRun | unittest.SkipTest) or type(error).__name__ == "Skipped":  # pytest.skip
        return Verdict.NOT_RUN, False
    if isinstance(error, SystemExit | KeyboardInterrupt):
        return Verdict.CRASH, False
    if isinstance(error, HarnessError | SetupError) or _ORACLE in files:
        return Verdict.ERROR, False
    if isinstance(error, Mismatch):
        return Verdict.FAIL, False
    adapter_files = set(_adapter_files(adapter))
    entered = next((i for i, file in enumerate(files) if file in adapter_files), None)
    if entered is not None:
        never_left = all(file in adapter_files for file in files[entered:])
        return (Verdict.ERROR, False) if never_left else (Verdict.FAIL, True)
    in_harness = len(files) > 1 and all(file.startswith(str(PACKAGE)) for file in files[1:])
    in_case = files[-1] == files[0] if files else True
    harness_bug = in_harness and not in_case and not isinstance(error, AssertionError)
    return (Verdict.ERROR if harness_bug else Verdict.FAIL), False


def _adapter_files(adapter: Adapter) -> Iterator[str]:
    classes: list[type] = [Sharded]
    for cls in classes:
        classes += cls.__subclasses__()
    for cls in (*classes, *type(adapter).__mro__):
        with suppress(TypeError, OSError):  # a built-in class has no file
            yield inspect.getfile(cls)


def _text_of(error: BaseException) -> str:
    try:
        return _shortened(str(error))
    except Exception:
        return "(its message cannot be printed)"


def _format(error: BaseException, frames: Sequence[FrameSummary]) -> str:
    described = traceback.TracebackException.from_exception(error)
    described.stack = traceback.StackSummary.from_list(frames)
    return _shortened("".join(described.format()))


def _shortened(text: str) -> str:
    if len(text) <= _LONGEST_TEXT:
        return text
    half = _LONGEST_TEXT // 2
    return f"{text[:half]}\n[... {len(text) - _LONGEST_TEXT} characters left out ...]\n{text[-half:]}"
