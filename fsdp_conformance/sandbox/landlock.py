"""Makes the file system read-only for this process and its descendants, which needs no privilege."""

import os
import struct
import sys
from collections.abc import Iterable

from fsdp_conformance.sandbox import kernel

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE_FILE, _TRUNCATE = 1 << 1, 1 << 14
#: By the version that brought them: writing, removing and making; moving between folders; truncating.
_CHANGES = {1: _WRITE_FILE | 0b1_1111_1111_0000, 2: 1 << 13, 3: _TRUNCATE}
_SIGNALS, _SIGNALS_SINCE = 1 << 1, 6
#: Before this version, it lets any file be truncated.
COMPLETE_SINCE = 3


def version() -> int:
    """0 without Landlock."""
    try:
        return kernel.call("syscall", _CREATE_RULESET, None, 0, 1) if sys.platform == "linux" else 0
    except OSError:
        return 0


def allow_changes_only_in(folders: Iterable[str], files_in: Iterable[str]) -> None:
    """Below `files_in`, files that exist can be written, and no more. Other processes cannot be signalled."""
    changes = sum(rights for since, rights in _CHANGES.items() if since <= version())
    rules = struct.pack("QQQ", changes, 0, _SIGNALS * (version() >= _SIGNALS_SINCE))
    ruleset = kernel.call("syscall", _CREATE_RULESET, rules, len(rules), 0)
    allowed = dict.fromkeys(files_in, changes & (_WRITE_FILE | _TRUNCATE)) | dict.fromkeys(folders, changes)
    for path, rights in allowed.items():
        descriptor = os.open(path, os.O_PATH)
        kernel.call("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)
    kernel.give_up_new_privileges()
    kernel.call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
