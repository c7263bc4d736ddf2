"""The Linux calls that Python does not offer."""

import ctypes
import os
import sys
from typing import Any

NEW_MOUNTS, NEW_USERS, NEW_PROCESSES, NEW_NETWORK = 0x20000, 0x10000000, 0x20000000, 0x40000000
_SET_DEATH_SIGNAL, _SET_CHILD_SUBREAPER, _SET_NO_NEW_PRIVILEGES = 1, 36, 38

_libc = ctypes.CDLL(None, use_errno=True)


class Unavailable(Exception):
    """This machine does not allow a kind of isolation. The message says what it refused."""


def call(function: str, *arguments: Any) -> int:
    """Raises `OSError` where the C library's function returns -1."""
    if not hasattr(_libc, function):
        raise OSError(f"this system has no {function}()")
    # A bare int would leave half of a 64-bit argument undefined.
    result = getattr(_libc, function)(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments))
    if result == -1:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
    return int(result)


def unshare(namespaces: int) -> None:
    """Without the privilege for them, they are made inside a user namespace in which the ids stay."""
    try:
        call("unshare", namespaces)
    except PermissionError:
        user, group = os.geteuid(), os.getegid()
        call("unshare", namespaces | NEW_USERS)
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)


def die_with_parent(signal_number: int) -> None:
    if sys.platform == "linux":
        call("prctl", _SET_DEATH_SIGNAL, int(signal_number), 0, 0, 0)


def adopt_orphans() -> None:
    """A process that detaches itself then stays among this one's descendants."""
    if sys.platform == "linux":
        call("prctl", _SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def give_up_new_privileges() -> None:
    call("prctl", _SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
