"""Names in stored expectations files that no release promises: retired ids, and the numbers of rows."""

import re

from fsdp_conformance.report.expectations.entry import Entry, Subject
from fsdp_conformance.spec.versions import retired

_ROW = re.compile(r"\btest_row_\d+$")


def is_row(entry: Entry, name: str) -> bool:
    """Whether it names a generated program by its number."""
    return entry.subject is Subject.CASE and bool(_ROW.search(name))


def is_obsolete(entry: Entry, name: str) -> bool:
    """Whether a name that matches no case was right when it was written, and so is no mistake."""
    ids = [each for each in retired() if ("::" in each) == (entry.subject is Subject.CASE)]
    return is_row(entry, name) or name not in entry.names_missing_from(ids)
