"""The gate's decision, with the workflow commands that GitHub shows as annotations on a job."""

import secrets

from fsdp_conformance.report.gate import Decision
from fsdp_conformance.report.text import abridge, one_line

_MOST_ITEMS = 10


def annotated(decision: Decision) -> list[str]:
    # Messages come from the implementation, and must not be taken for commands.
    token = secrets.token_hex(16)
    lines = [f"::stop-commands::{token}", *decision.lines(), f"::{token}::"]
    for each in decision.objections:
        lines.append(_command("error", each.kind.label, each.text, *abridge(each.items, _MOST_ITEMS)))
    lines += [_command("warning", "warning", warning) for warning in decision.warnings]
    if not decision.objections:
        lines.append(_command("notice", "gate passed", decision.conclusion, *decision.notes))
    return lines


def _command(level: str, title: str, *lines: str) -> str:
    text = "%0A".join(one_line(line, 600).replace("%", "%25") for line in lines)
    return f"::{level} title=FSDP conformance%3A {title}::{text}"
