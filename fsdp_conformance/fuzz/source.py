"""Writes a program as a test file."""

from fsdp_conformance.programs.program import Program

_TEMPLATE = """\
{comments}
from fsdp_conformance import FSDPTest, conforms
from fsdp_conformance.fuzz.clauses import CORRECT


class TestFinding(FSDPTest):
    world_size = {program.world_size}

    @conforms(CORRECT)
    def test_finding(self):
        self.run_program("{program}")
"""


def write_source(program: Program, header: str) -> str:
    comments = "".join(f"# {line}".rstrip() + "\n" for line in header.splitlines())
    return _TEMPLATE.format(comments=comments, program=program)
