"""Looks for the simplest conditions under which a case still fails, and the shortest script for them."""

import re
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from fsdp_conformance.programs.program import Program
from fsdp_conformance.ranks.worker.preparation import import_lazy_modules
from fsdp_conformance.report.results import Report
from fsdp_conformance.report.symptoms import describe_cause
from fsdp_conformance.report.text import count, one_line
from fsdp_conformance.report.wording import implementation_name
from fsdp_conformance.reproduction.journal import UNWRITABLE, Ending, Journal, Kind, Statement
from fsdp_conformance.reproduction.recording.ranks import Conditions, record
from fsdp_conformance.reproduction.subject import Subject
from fsdp_conformance.reproduction.testing import pattern_of, run_script, shows
from fsdp_conformance.reproduction.writing.merging import merge
from fsdp_conformance.reproduction.writing.pruning import needed
from fsdp_conformance.reproduction.writing.script import Launch, write_script
from fsdp_conformance.spec.errors import SetupError
from fsdp_conformance.spec.features import Feature
from fsdp_conformance.spec.refusals import holds_pattern
from fsdp_conformance.spec.verdicts import Verdict

_PATIENCE, _PATIENCE_FOR_A_HANG = 120, 20
#: A race is looked for in this many steps first.
_FEW_STEPS = (1, 2, 3)
_TORCH_API = re.compile(r"^from torch\.distributed\.fsdp(?=[\w.]* import )(?!\._)", re.MULTILINE)


@dataclass(frozen=True)
class Reproduction:
    source: str
    conditions: Conditions
    #: What the script ended with when it was run.
    last_words: str
    #: Whether it exits 0 with the reference engine. `None` unless it imports PyTorch's FSDP.
    passes_on_reference: bool | None


class Search:
    """`say` is told what is being tried."""

    def __init__(self, report: Report, subject: Subject, say: Callable[[str], None]) -> None:
        self._report, self._subject, self._say = report, subject, say
        self._patience = _PATIENCE_FOR_A_HANG if subject.result.verdict is Verdict.TIMEOUT else _PATIENCE
        self._obstacle = ""
        import_lazy_modules()  # once, for every rank of every attempt

    def find(self) -> Reproduction:
        """Raises `SetupError` with the reason if there is none."""
        for conditions in self._conditions():
            journals = self._record(conditions)
            if journals is None:
                continue
            for simpler in self._simplifications(conditions, journals):
                if (smaller := self._record(simpler, _PATIENCE_FOR_A_HANG)) and (
                    found := self._write(simpler, smaller)
                ):
                    return found
            if found := self._write(conditions, journals):
                return found
            # The fault may come from something that the adapter's file does when it is imported.
            imported = replace(conditions, imports_adapter=True)
            may_differ = not journals[0].facts["imports_adapter"] and re.search(
                "[.:]", self._subject.settings.adapter
            )
            if may_differ and (again := self._record(imported)) and (found := self._write(imported, again)):
                return found
        subject = self._subject
        advice = f" To see the failure, run: {subject.result.repeat}" if subject.result.repeat else ""
        raise SetupError(f"No script could be made for {subject.result.id}: {self._obstacle}.{advice}")

    def _conditions(self) -> Iterator[Conditions]:
        """A script for `cpu` needs nothing but torch."""
        subject, device = self._subject, self._subject.settings.device
        program = Program.parse(subject.program or "")
        on_cpu = program.admitted(list(Feature), False, None)
        needs_device = subject.case.min_devices or on_cpu != program.admitted(list(Feature), True, None)
        if device != "cpu" and not (needs_device or re.match(r"\d+ race", subject.result.message)):
            yield Conditions("cpu", subject.world_size)
        # A script gives each rank a device of its own.
        devices = [] if subject.result.devices_shared and device == "cuda" else [device]
        for each in devices + ["sim"] * (device == "cuda"):
            yield Conditions(each, subject.world_size)
            if subject.trigger:
                yield Conditions(each, subject.world_size, reads_last=True)

    def _simplifications(self, conditions: Conditions, journals: list[Journal]) -> Iterator[Conditions]:
        """A generated program has been shrunk already. A case's own checks hold only for its own sizes."""
        ending = journals[self._lead(journals) or 0].ending
        assert ending is not None
        by_oracle = ending.kind is Kind.EXCEPTION or (ending.difference and ending.difference.tolerance)
        if self._subject.program is not None or not by_oracle:
            return
        is_deep = any("depth=" in text for text in journals[0].definitions.values())
        is_flat = not any("'replicate'" in s.code or "'tensor'" in s.code for s in journals[0].statements)
        fewer = min(conditions.world_size, 2) if is_flat else conditions.world_size
        simpler = [replace(conditions, world_size=fewer, is_shallow=each) for each in (is_deep, False)]
        yield from (each for each in dict.fromkeys(simpler) if each != conditions)

    def _record(self, conditions: Conditions, patience: int = 0) -> list[Journal] | None:
        shallow = ", with a model of one block" * conditions.is_shallow
        self._say(
            f"Running the case on {conditions.device} with {count(conditions.world_size, 'rank')}{shallow}."
        )
        try:
            journals = record(self._subject, conditions, patience or self._patience)
        except SetupError as error:
            self._obstacle = str(error).rstrip(".")
            return None
        endings = [journal.ending for journal in journals if journal.ending]
        if (lead := self._lead(journals)) is None:
            failures = [each.message or each.kind.value for each in endings if each.kind is not Kind.PASSED]
            self._obstacle = (
                f"run again on {conditions.device}, it fails in another way: {one_line(failures[0], 300)}"
                if failures
                else f"run again on {conditions.device}, it passes: the fault is fixed, or comes and goes"
            )
            return None
        if endings[lead].kind is Kind.UNWRITTEN:
            self._obstacle = (
                "only the harness can make its check, as when it counts collectives or searches "
                f"memory ({one_line(endings[lead].message)})"
            )
            return None
        return journals

    def _lead(self, journals: list[Journal]) -> int | None:
        """The rank that was the first to fail as the report says."""
        result = self._subject.result

        def is_alike(ending: Ending) -> bool:
            if result.verdict in (Verdict.CRASH, Verdict.TIMEOUT):  # Which it becomes depends on timing.
                return ending.kind in (Kind.DIED, Kind.HUNG, Kind.EXCEPTION)
            if ending.kind in (Kind.PASSED, Kind.ABANDONED, Kind.DIED, Kind.HUNG):
                return False
            steps = {each.step for each in (ending.difference, result.difference) if each}
            return len(steps) < 2 and holds_pattern(result.message, pattern_of(ending))

        def order(rank: int) -> tuple[bool, int]:
            journal = journals[rank]
            has_hung = journal.ending is not None and journal.ending.kind is Kind.HUNG
            return has_hung, len(journal.statements) * (-1 if has_hung else 1)

        alike = [rank for rank, journal in enumerate(journals) if journal.ending and is_alike(journal.ending)]
        return min(alike, key=order, default=None)

    def _write(self, conditions: Conditions, journals: list[Journal]) -> Reproduction | None:
        lead = self._lead(journals) or 0
        ending = journals[lead].ending
        assert ending is not None
        statements, definitions = merge(journals, lead)
        launch = Launch(
            self._heading(ending, conditions, journals[lead].facts["imports_adapter"]),
            self._subject.settings.adapter,
            conditions.device,
            conditions.world_size,
            self._patience,
            self._subject.may_refuse and ending.kind is not Kind.EXCEPTION and not self._subject.did_harm,
            journals[lead].facts,
        )
        sources = (write_script(each, definitions, launch) for each in _selections(statements, ending))
        for source in dict.fromkeys(sources):
            if UNWRITABLE in source:
                self._obstacle = "the case gives the engine an object that only the harness can make"
                continue
            self._say(f"Running a script of {len(source.splitlines())} lines.")
            outcome = run_script(source, self._patience, afresh=ending.kind is Kind.HUNG)
            if shows(outcome, ending) and ending.kind is not Kind.HUNG:
                outcome = run_script(source, self._patience, afresh=True)
            if shows(outcome, ending):
                return Reproduction(source, conditions, outcome.last_words, self._control(source))
            self._obstacle = (
                "the calls that were recorded do not show the same failure by themselves "
                f"({'they pass' if outcome.code == 0 else one_line(outcome.last_words)})"
            )
        return None

    def _control(self, source: str) -> bool | None:
        other, changes = _TORCH_API.subn("from reference_impl.fsdp", source)
        return run_script(other, self._patience, afresh=False).code == 0 if changes else None

    def _heading(self, ending: Ending, conditions: Conditions, imports_adapter: bool) -> str:
        subject, run = self._subject, self._report.run
        what = {Kind.HUNG: "the ranks hang", Kind.DIED: f"a rank {ending.message}"}.get(
            ending.kind, ending.message
        )
        case = (
            subject.result.id
            if subject.program is None
            else f'the generated program "{describe_cause(subject.result.causes[0])}"'
        )
        needs = ["The package fsdp-conformance loads the adapter."] * imports_adapter
        needs += ["The device is the simulated accelerator of fsdp-conformance."] * (
            conditions.device == "sim"
        )
        paragraphs = [
            f"{implementation_name(run)}: {one_line(what.partition(chr(10))[0].rstrip(':'), 300)}",
            " ".join(
                [
                    "Run this with `python`. It exits 1 while the fault is there, and 0 once it is fixed.",
                    *needs,
                ]
            ),
            f"Written by `fsdp-conformance reproduce` from {case}.",
        ]
        return "\n\n".join(
            textwrap.fill(each, 106, break_long_words=False, break_on_hyphens=False) for each in paragraphs
        )


def _selections(statements: list[Statement], ending: Ending) -> Iterator[list[Statement]]:
    """Shortest first. Each is a valid program, so a correct engine passes it."""
    if not statements:
        return
    if ending.kind is Kind.EXCEPTION:
        statements = [*statements[:-1], replace(statements[-1], raised=False)]
    era, measures_memory = statements[-1].era, any("memory_" in each.code for each in statements)
    frees = measures_memory and len(ending.figures) == 1

    def is_optional(statement: Statement) -> bool:
        is_collection = statement.code == "gc.collect()" and not frees
        return statement.is_read or is_collection or 0 < statement.era < era

    if ending.kind is Kind.RACE:  # No statement is the one that fails.
        statements = [*statements, Statement("None", is_pure=True, era=era)]
    for steps in _FEW_STEPS if ending.kind is Kind.RACE else ():
        yield needed([each for each in statements if each.era < era or each.step < steps], is_optional, frees)
    yield needed(statements, is_optional, frees)
    yield needed(statements, lambda _: False, frees)
