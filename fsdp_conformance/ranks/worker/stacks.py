"""Samples the stacks of running threads without touching their frames.

A reference to a frame, however brief, can keep its tensors alive and spoil a measurement of memory.
"""

import faulthandler
import os
import re
import tempfile
from traceback import FrameSummary

_LINE = re.compile(
    r'^(?:Current t|T)hread (?P<thread>0x\w+)|^  File "(?P<file>.*)", line (?P<line>\d+) in (?P<name>.*)',
    re.MULTILINE,
)


def sample_stacks() -> dict[int, list[FrameSummary]]:
    """By thread id, outermost frame first."""
    with tempfile.TemporaryFile() as dump:
        faulthandler.dump_traceback(dump, all_threads=True)
        text = os.pread(dump.fileno(), os.fstat(dump.fileno()).st_size, 0).decode("unicode_escape", "replace")
    stacks: dict[int, list[FrameSummary]] = {}
    for match in _LINE.finditer(text):
        if match["thread"]:
            frames = stacks[int(match["thread"], 16)] = []
        else:
            frames.insert(
                0, FrameSummary(match["file"], int(match["line"]), match["name"], lookup_line=False)
            )
    return stacks
