"""Writes a program as a test file."""

from fsdp_conformance.programs.program import Program
from fsdp_conformance.spec.clause import Clause

#: Unlike `combinations.any`, it holds whether or not the adapter claims `combinations`.
CORRECT = Clause(
    "fuzz.correct",
    "Any training loop over claimed features gives the oracle's result.",
    "No list of cases covers every combination.",
)

_TEMPLATE = """\
{comments}
from fsdp_conformance import Clause, FSDPTest, conforms

CORRECT = Clause(
    "{clause.id}",
    "{clause.text}",
    "{clause.reason}",
)


class TestFinding(FSDPTest):
    world_size = {program.world_size}

    @conforms(CORRECT)
    def test_finding(self):
        self.run_program("{program}")
"""


def write_source(program: Program, header: str) -> str:
    comments = "".join(f"# {line}".rstrip() + "\n" for line in header.splitlines())
    return _TEMPLATE.format(comments=comments, program=program, clause=CORRECT)
