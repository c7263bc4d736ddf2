"""One `[[expect]]` table: which cases it speaks of, and in which runs."""

import fnmatch
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from fsdp_conformance.report.expectations.extent import Extent, extent_of
from fsdp_conformance.report.results import CaseResult, Cause, RunInfo
from fsdp_conformance.report.symptoms import SIMPLEST, symptom
from fsdp_conformance.spec.refusals import holds_pattern
from fsdp_conformance.spec.verdicts import Verdict

REASON_PLACEHOLDER = "TODO: say why"
#: In the message of a race that the checker has found.
_RACE = "race(s)"
#: How a race shows with no checker: under a delay, or by itself as a wrong number.
_EFFECTS = ("with delayed", "differs from the oracle", "ranks * disagree about")


class Subject(Enum):
    CASE = "case"
    CLAUSE = "clause"
    FEATURE = "feature"
    CAUSE = "cause"


# From the most specific way to name a case to the least: (subject, whether by a pattern).
_PRECEDENCE = (
    (Subject.CASE, False),
    (Subject.CLAUSE, False),
    (Subject.CASE, True),
    (Subject.CLAUSE, True),
    (Subject.FEATURE, False),
    (Subject.CAUSE, False),
)


def names_in(case: CaseResult, subject: Subject) -> list[str]:
    """The names by which an entry about `subject` can refer to `case`."""
    if subject is Subject.CASE:
        return [case.id]
    if subject is Subject.CAUSE:
        return []  # Each cause is looked up by itself.
    return case.clauses if subject is Subject.CLAUSE else case.features


@dataclass(frozen=True)
class Conditions:
    devices: tuple[str, ...] = ()
    backends: tuple[str, ...] = ()
    #: A library's name and the versions meant. The empty name stands for the implementation itself.
    versions: tuple[tuple[str, SpecifierSet], ...] = ()

    def __len__(self) -> int:
        return bool(self.devices) + bool(self.backends) + len(self.versions)

    def hold(self, run: RunInfo) -> bool:
        installed: dict[str, str] = {canonicalize_name(name): text for name, text in run.versions.items()}
        installed |= {"": run.implementation_version, "spec": run.spec_version}
        return (
            (not self.devices or run.device.lower() in self.devices)
            and (not self.backends or run.backend.lower() in self.backends)
            and all(_satisfies(installed.get(name, ""), wanted) for name, wanted in self.versions)
        )


@dataclass(frozen=True)
class Entry:
    subject: Subject
    names: tuple[str, ...]
    verdicts: tuple[Verdict, ...]
    reason: str
    conditions: Conditions
    line: int
    #: One of these patterns, or of `refusals`, must be in the message of a case that does not pass.
    messages: tuple[str, ...] = ()
    #: Like `messages`, each as `Type: text`. A refusal that matches one is declared.
    refusals: tuple[str, ...] = ()
    symptoms: tuple[str, ...] = ()
    #: A failure whose message has a larger figure in one of these units is another one.
    bounds: tuple[Extent, ...] = ()
    #: What the engine's manual says against doing this.
    misuse: str = ""
    #: It names a race, and the run has no checker.
    takes_effects: bool = False

    def allows(self, case: CaseResult) -> bool:
        return case.verdict in self.verdicts and not self.discrepancy(case)

    def under_delays(self) -> "Entry":
        """A race that the checker has found shows only by its effects, or not at all."""
        if not any(_RACE in text for text in self.messages):
            return self
        verdicts = tuple(dict.fromkeys((*self.verdicts, Verdict.PASS)))
        return replace(self, verdicts=verdicts, takes_effects=True)

    def discrepancy(self, case: CaseResult) -> str:
        """How a case with an allowed verdict differs from the known one; empty if it does not."""
        if case.verdict is Verdict.PASS:
            return ""
        if self.symptoms and symptom(case) not in ("", *self.symptoms):
            return f"it is {symptom(case)}"
        if (extent := extent_of(case) if self.bounds else None) is not None:
            for bound in self.bounds:
                if bound.unit == extent.unit and bound.number < extent.number:
                    return f"it has got worse: {extent}, where at most {bound} is expected"
        # Which of the two a mismatch of collectives becomes, and on which rank, depends on timing.
        has_no_words = case.verdict in (Verdict.TIMEOUT, Verdict.CRASH) and Verdict.FAIL in self.verdicts
        texts = (*self.messages, *_EFFECTS) if self.takes_effects else self.messages
        matches = self.declares(case) or any(holds_pattern(case.message, text) for text in texts)
        return (
            ""
            if matches or has_no_words or not (self.messages or self.refusals)
            else "its message is another"
        )

    def declares(self, case: CaseResult) -> bool:
        kind, _, text = case.message.partition(": ")
        parts = (refusal.partition(":") for refusal in self.refusals)
        return any(kind == name.strip() and holds_pattern(text, pattern) for name, _, pattern in parts)

    def names_cause(self, cause: Cause) -> bool:
        """Whether the cause has all the choices of one of its names. Each choice may be a pattern."""
        return self.subject is Subject.CAUSE and any(
            all(fnmatch.filter(cause.choices or [SIMPLEST], word) for word in name.lower().split())
            for name in self.names
        )

    def distance(self, case: CaseResult) -> int | None:
        """How loosely this entry names `case`, 0 being its exact id; None if it does not name it."""
        offered = names_in(case, self.subject)
        if not self._exact.isdisjoint(map(self._fold, offered)):
            return _PRECEDENCE.index((self.subject, False))
        if any(pattern.match(self._fold(name)) for pattern in self._patterns.values() for name in offered):
            return _PRECEDENCE.index((self.subject, True))
        return None

    def names_missing_from(self, known: Collection[str]) -> list[str]:
        """This entry's names and patterns that match nothing in `known`."""
        folded = known if self.subject is Subject.CASE else set(map(self._fold, known))
        return [
            name
            for name in self.names
            if self._fold(name) not in folded
            and not (name in self._patterns and any(map(self._patterns[name].match, folded)))
        ]

    @property
    def is_unexplained(self) -> bool:
        return self.reason.startswith(REASON_PLACEHOLDER)

    def _fold(self, name: str) -> str:
        # Two case ids may differ only in letter case; clause ids and features never do.
        return name if self.subject is Subject.CASE else name.lower()

    @cached_property
    def _exact(self) -> frozenset[str]:
        return frozenset(map(self._fold, self.names))

    @cached_property
    def _patterns(self) -> dict[str, re.Pattern[str]]:
        # Brackets are literal, because pytest writes parameters in them.
        return {
            name: re.compile(fnmatch.translate(self._fold(name).replace("[", "[[]")))
            for name in self.names
            if "*" in name or "?" in name
        }


def _satisfies(version: str, wanted: SpecifierSet) -> bool:
    try:
        return wanted.contains(Version(version), prereleases=True)
    except InvalidVersion:
        return False
