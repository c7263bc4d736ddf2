"""The README's commands. Its first two, which install the project and run pytest, are `.ci/run`'s own."""

import dataclasses
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import fsdp_conformance

ROOT = Path(__file__).parents[2]
BLOCKS = re.findall(r"^```sh\n(.*?)^```", (ROOT / "README.md").read_text(), flags=re.DOTALL | re.MULTILINE)


@pytest.mark.timeout(900)
@pytest.mark.slow
def test_the_commands_for_another_implementation(tmp_path):
    outputs = {}
    for line in BLOCKS[1].splitlines():
        program, *arguments = shlex.split(line, comments=True)
        assert program == "fsdp-conformance"
        command = [sys.executable, "-m", "fsdp_conformance", *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, f"{line}\n{done.stdout}\n{done.stderr}"
        outputs[arguments[0]] = done.stdout
    assert "conformant" in outputs["gate"].lower()
    assert (tmp_path / "my_fsdp.py").is_file()


def test_the_manual_has_every_public_name():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    names = [*fsdp_conformance.__all__, *(field.name for field in dataclasses.fields(fsdp_conformance.Setup))]
    code = " ".join(re.findall(r"```.*?```|`[^`\n]+`", manual, flags=re.DOTALL))
    assert [name for name in names if not re.search(rf"\b{name}\b", code)] == []
