"""From a program that fails to the fewest choices that make it fail, and on past them to other faults."""

import fnmatch
from collections import ChainMap, Counter
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import combinations, product
from typing import Generic, TypeVar

from fsdp_conformance.programs.program import Pair, Program, compatible, pairs_of
from fsdp_conformance.report.results import CaseResult
from fsdp_conformance.report.symptoms import signature
from fsdp_conformance.spec.verdicts import Verdict

Y = TypeVar("Y")
#: How many programs may stand in for one that fails. What they leave uncovered counts as hidden.
_MOST_STAND_INS = 6
#: The part of their words that two messages of one error have in common.
_LEAST_LIKENESS = 0.6
#: These have no message that would tell one fault from another.
_MUTE = frozenset({Verdict.TIMEOUT, Verdict.CRASH})


@dataclass
class Exploration:
    #: Each is the smallest form of a failure, a refusal, or something that could not run.
    causes: dict[Program, CaseResult] = field(default_factory=dict)
    #: The programs that passed.
    passed: list[tuple[Program, CaseResult]] = field(default_factory=list)


@dataclass
class Knowledge:
    """What the cases of a run share, so that each program runs once and each cause is shrunk once."""

    #: Causes that are expected, as patterns such as "evaluate=* reshard=never". They only save time.
    suspects: Sequence[str] = ()
    results: dict[Program, CaseResult] = field(default_factory=dict)
    causes: dict[Program, CaseResult] = field(default_factory=dict)
    #: These fail beside the oracle already, so shrinking them needs no other monitor.
    early_failures: set[Program] = field(default_factory=set)
    #: Passes of programs that only ran beside the oracle. They judge no pair.
    partial_passes: dict[Program, CaseResult] = field(default_factory=dict)


@dataclass
class Explorer(Generic[Y]):
    """`run` judges one program, as a refusal if asked. `run_early` stops after the oracle's comparisons."""

    run: Callable[[Program, bool], Generator[Y, None, CaseResult]]
    known: Knowledge = field(default_factory=Knowledge)
    run_early: Callable[[Program], Generator[Y, None, CaseResult]] | None = None

    def explore(self, program: Program, duties: set[Pair], found: Exploration) -> Generator[Y, None, None]:
        """Run `program`. If it fails, cover the pairs in `duties` with programs that avoid the causes."""
        for suspect in _matching(program, (name for name in self.known.suspects if "*" not in name)):
            yield from self._try(suspect)
        open_pairs, candidate, runs = set(duties), program, 0
        while runs <= _MOST_STAND_INS:
            if not self._within(candidate):  # or it is known to fail
                runs += 1
                result = yield from self.result(candidate)
                if result.verdict is Verdict.PASS:
                    found.passed.append((candidate, result))
                    open_pairs -= pairs_of(candidate)
                else:
                    yield from self._explain(candidate, result)
            found.causes |= {cause: self.known.causes[cause] for cause in self._within(candidate)}
            candidate = avoiding(program, list(self.known.causes), open_pairs)
            if not pairs_of(candidate) & open_pairs:
                break
        for cause in self._within(program):
            yield from self._look_before(cause, program, open_pairs, found)

    def failing_suspects(self, choices: Collection[str]) -> Generator[Y, None, list[Program]]:
        """The single choices and pairs among `choices` that are expected to fail, and do.

        Each is run even if it holds a known cause, so that every case and shard gets the same answer.
        """
        failing = []
        for suspect in _short_forms(self.known.suspects, choices):
            if (yield from self.result(suspect)).verdict is not Verdict.PASS:
                yield from self._try(suspect)
                failing.append(suspect)
        return failing

    def _look_before(
        self, cause: Program, program: Program, open_pairs: set[Pair], found: Exploration
    ) -> Generator[Y, None, None]:
        """No program can avoid a choice that always fails. Another fault shows if it comes first."""
        if len(cause.choices) != 1 or self.known.causes[cause].verdict is not Verdict.FAIL:
            return
        hidden = {pair for pair in open_pairs if not cause.choices.isdisjoint(pair)}
        candidate = avoiding(program, [other for other in self.known.causes if other != cause], hidden)
        if pairs_of(candidate) & hidden:
            yield from self._explain(candidate, (yield from self.result(candidate)))
            found.causes |= {each: self.known.causes[each] for each in self._within(candidate)}

    def causes_in(self, program: Program) -> Generator[Y, None, list[Program]]:
        """Those that give its own error. If it fails and none is known, it is shrunk to a new one."""
        result = yield from self.result(program)
        if result.verdict is not Verdict.PASS and not self._explaining(program, result):
            smallest = yield from self._shrink(program, result)
            first = yield from self.result(smallest)
            self.known.causes[smallest] = yield from as_refusal(self.run, smallest, first)
        return self._explaining(program, result)

    def _explain(self, failing: Program, result: CaseResult) -> Generator[Y, None, None]:
        """Find its cause. Guesses come first: one fault often has a cause for each value of a factor."""
        alike = [" ".join(f"{choice.factor}=*" for choice in cause) for cause in self.known.causes]
        for suspect in _matching(failing, [*self.known.suspects, *alike]):
            if not self._explaining(failing, result):
                yield from self._try(suspect)
        yield from self.causes_in(failing)

    def _try(self, suspect: Program) -> Generator[Y, None, None]:
        if not self._within(suspect):
            yield from self.causes_in(suspect)

    def _explaining(self, program: Program, result: CaseResult) -> list[Program]:
        known = self.known
        # A refusal's first run was a mere failure, which would pass for the cause of any hang.
        shown = known.causes if result.verdict in _MUTE else ChainMap(known.results, known.causes)
        return [cause for cause in self._within(program) if is_same_error(shown[cause], result)]

    def _within(self, program: Program) -> list[Program]:
        return [cause for cause in self.known.causes if _holds(program, cause)]

    def result(self, program: Program) -> Generator[Y, None, CaseResult]:
        if program not in self.known.results:
            self.known.results[program] = yield from self.run(program, False)
        return self.known.results[program]

    def _early_result(self, program: Program) -> Generator[Y, None, CaseResult]:
        known = self.known
        if program in known.partial_passes:
            return known.partial_passes[program]
        if program in known.results or self.run_early is None:
            return (yield from self.result(program))
        result = yield from self.run_early(program)
        (known.partial_passes if result.verdict is Verdict.PASS else known.results)[program] = result
        return result

    def _shrink(self, program: Program, first: CaseResult) -> Generator[Y, None, Program]:
        """Leave out half of the choices, then a quarter, and so on, for as long as the error stays."""
        result = self._early_result if program in self.known.early_failures else self.result

        def fails(smaller: Program) -> Generator[Y, None, bool]:
            found = yield from result(smaller)
            if first.verdict in _MUTE:
                found = yield from as_refusal(self.run, smaller, found)
            return is_same_error(found, first)

        if program.sizes and (yield from fails(Program(program.choices))):
            program = Program(program.choices)
        program = program.keeping(program.spelled_out)  # What a choice implies may be all that it takes.
        size = max(len(program.choices) // 2, 1)
        while True:
            before = program
            # The mesh goes first: fewer ranks make all the later runs cheaper.
            names = sorted(program.choices, key=lambda name: (not name.startswith("mesh="), name))
            for start in range(0, len(names), size):
                smaller = program.keeping(program.choices - set(names[start : start + size]))
                if (yield from fails(smaller)):
                    program = smaller
            if size == 1 and program == before:
                return program
            size = max(min(size, len(program.choices)) // 2, 1)


def is_same_error(one: CaseResult, other: CaseResult) -> bool:
    """Whether two results could show one fault. A hang or a crash could be any failure, but no refusal."""
    if Verdict.PASS in (one.verdict, other.verdict):
        return False
    if {one.verdict, other.verdict} & _MUTE:
        return one.verdict.is_failure and other.verdict.is_failure
    return SequenceMatcher(None, _telling_words(one), _telling_words(other)).ratio() >= _LEAST_LIKENESS


def _telling_words(result: CaseResult) -> list[str]:
    """Without the names of tensors and operators, which differ between programs."""
    if result.difference is not None or "disagree about" in result.message:
        return ["wrong numbers"]  # Which tensor shows them first depends on what the program reads.
    return [word for word in signature(result).split() if word.rstrip(":,").isalpha()]


def as_refusal(
    run: Callable[[Program, bool], Generator[Y, None, CaseResult]], program: Program, first: CaseResult
) -> Generator[Y, None, CaseResult]:
    """`first`, unless it is a loud failure of a program that may be refused."""
    if first.verdict is not Verdict.FAIL or first.silent or not program.refusable:
        return first
    second = yield from run(program, True)
    return first if second.verdict is Verdict.PASS else second


def _matching(program: Program, patterns: Iterable[str]) -> Iterator[Program]:
    """The parts of `program` that the patterns describe, smallest first."""
    for words in sorted((pattern.lower().split() for pattern in dict.fromkeys(patterns)), key=len):
        matches = [fnmatch.filter(program.spelled_out, word) for word in words]
        if all(matches):
            yield Program(frozenset(name for names in matches for name in names))


def _short_forms(patterns: Iterable[str], choices: Collection[str]) -> list[Program]:
    """Every program of one or two of `choices` that a pattern describes."""
    forms = {
        tuple(sorted(names))
        for pattern in patterns
        if len(words := pattern.lower().split()) in (1, 2)
        for names in product(*(fnmatch.filter(choices, word) for word in words))
        if all(compatible(*pair, owns_tools=True) for pair in combinations(names, 2))
    }
    return [Program(frozenset(names)) for names in sorted(forms, key=lambda names: (len(names), names))]


def _holds(program: Program, cause: Program) -> bool:
    return cause.choices <= program.spelled_out and cause.sizes in (0, program.sizes)


def avoiding(program: Program, causes: list[Program], open_pairs: set[Pair]) -> Program:
    """As much of `program` as holds no cause, starting with the choices that are in the most open pairs."""

    def is_clear(choices: Iterable[str]) -> bool:
        smaller = program.keeping(choices)
        return not any(_holds(smaller, cause) for cause in causes)

    wanted = set(filter(is_clear, open_pairs))
    demand = Counter(name for pair in wanted for name in pair)
    chosen = set(max(sorted(wanted), key=lambda pair: demand[pair[0]] + demand[pair[1]], default=()))
    for name in sorted(demand, key=lambda name: (-demand[name], name)):
        if is_clear({*chosen, name}):
            chosen.add(name)
    return program.keeping(chosen)
