"""Rules on a run's connections and, where no namespace does, on its signals and its changes to files."""

import errno
import os
import socket
import sys
from contextlib import suppress
from typing import NamedTuple

import psutil

from fsdp_conformance.sandbox import seccomp
from fsdp_conformance.sandbox.network import Network, internet_address
from fsdp_conformance.sandbox.seccomp import SystemCall
from fsdp_conformance.sandbox.view import View

_CURRENT_FOLDER, _NO_FOLLOW = -100, 0x100
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_MOST_REFUSALS = 20


class _Path(NamedTuple):
    """The positions of the arguments that name a file."""

    folder: int | None
    name: int | None
    follows_link: bool = False
    #: Flags that can turn following off.
    flags: int | None = None


_PLAIN, _FOLLOWED, _AT, _OPEN_FILE = _Path(None, 0), _Path(None, 0, True), _Path(0, 1), _Path(0, None)
_CHANGED = {
    **dict.fromkeys(("mkdir", "rmdir", "unlink", "mknod", "lchown", "lsetxattr", "lremovexattr"), (_PLAIN,)),
    **dict.fromkeys(("open", "creat", "truncate", "chmod", "chown", "utime", "utimes"), (_FOLLOWED,)),
    **dict.fromkeys(("setxattr", "removexattr"), (_FOLLOWED,)),
    **dict.fromkeys(("mkdirat", "mknodat", "unlinkat"), (_AT,)),
    **dict.fromkeys(("openat", "fchmodat", "futimesat"), (_Path(0, 1, True),)),
    **dict.fromkeys(("fchmod", "fchown", "fsetxattr", "fremovexattr"), (_OPEN_FILE,)),
    **dict.fromkeys(("utimensat", "fchmodat2"), (_Path(0, 1, True, 3),)),
    **dict.fromkeys(("renameat", "renameat2"), (_AT, _Path(2, 3))),
    "fchownat": (_Path(0, 1, True, 4),),
    "rename": (_PLAIN, _Path(None, 1)),
    # A hard link to a real file would make that file writable.
    "link": (_FOLLOWED, _Path(None, 1)),
    "linkat": (_Path(0, 1, True), _Path(2, 3)),
    "symlink": (_Path(None, 1),),
    "symlinkat": (_Path(1, 2),),
}
_OPEN_FLAGS = {"open": 1, "openat": 2}
#: The positions of the address and of its length.
_ADDRESSES = {"connect": (1, 2), "sendto": (4, 5)}
#: These carry their paths where the guard does not look. Callers fall back on the older calls.
_UNSEEN = dict.fromkeys(("openat2", "io_uring_setup"), errno.ENOSYS)


class Guard:
    def __init__(self, view: View, network: Network) -> None:
        self._view, self._network = view, network
        #: What the run was kept from doing, each as the end of "It tried to ...".
        self.refusals: list[str] = []

    def install(self) -> int | None:
        """In the run's first process. Returns the descriptor on which its calls are announced."""
        held: dict[str, tuple[int, int] | None] = {"connect": None, "sendto": (5, 0xFFFFFFFF)}
        if not self._view.needs_file_guard:
            return seccomp.hold(held, {})
        held |= dict.fromkeys(("kill", *_CHANGED))
        return seccomp.hold(held | {name: (at, _WRITES) for name, at in _OPEN_FLAGS.items()}, _UNSEEN)

    def rule(self, call: SystemCall) -> int:
        if call.name in _ADDRESSES:
            return self._rule_on_address(call)
        return self._rule_on_signal(call) if call.name == "kill" else self._rule_on_change(call)

    def _refuse(self, deed: str, error: int) -> int:
        if deed not in self.refusals and len(self.refusals) < _MOST_REFUSALS:
            self.refusals.append(deed)
        return error

    def _rule_on_address(self, call: SystemCall) -> int:
        position, length = _ADDRESSES[call.name]
        raw = call.memory(position, min(max(call.integer(length), 0), 256))
        if address := internet_address(raw):
            is_permitted = self._network.permits(*address, call.pid)
            return (
                0 if is_permitted else self._refuse("reach {} at port {}".format(*address), errno.ENETUNREACH)
            )
        # A daemon such as Docker's would change files on the run's behalf.
        is_unix = int.from_bytes(raw[:2], sys.byteorder) == socket.AF_UNIX
        if is_unix and self._view.needs_file_guard and (name := raw[2:].partition(b"\0")[0]):
            path = os.path.join(os.readlink(f"/proc/{call.pid}/cwd"), os.fsdecode(name))
            return 0 if self._view.admits(path, follows_link=True, keeps_content=True) else errno.ECONNREFUSED
        return 0

    def _rule_on_signal(self, call: SystemCall) -> int:
        target, number = call.integer(0), call.integer(1)
        if target == 0 or number == 0:
            return 0
        own = set()
        for process in psutil.Process().children(recursive=True):
            with suppress(ProcessLookupError):
                own |= {process.pid, -os.getpgid(process.pid)}
        return 0 if target in own - {-os.getpgid(0)} else errno.ESRCH

    def _rule_on_change(self, call: SystemCall) -> int:
        flags = call.arguments[_OPEN_FLAGS[call.name]] if call.name in _OPEN_FLAGS else 0
        for where in _CHANGED[call.name]:
            path = _path_of(call, where)
            follows = where.follows_link and not (where.flags and call.arguments[where.flags] & _NO_FOLLOW)
            keeps = call.name != "creat" and not flags & os.O_TRUNC
            if os.path.isabs(path) and not self._view.admits(path, follows_link=follows, keeps_content=keeps):
                if call.name.startswith("mkdir") and os.path.lexists(path):
                    return errno.EEXIST
                return errno.EROFS if "__pycache__" in path else self._refuse(f"change {path}", errno.EROFS)
        return 0


def _path_of(call: SystemCall, where: _Path) -> str:
    """Not absolute for a pipe or a socket."""
    has_name = where.name is not None and call.arguments[where.name]
    name = os.fsdecode(call.memory(where.name or 0).partition(b"\0")[0]) if has_name else ""
    if os.path.isabs(name):
        return name
    folder = _CURRENT_FOLDER if where.folder is None else call.integer(where.folder)
    link = "cwd" if folder == _CURRENT_FOLDER else f"fd/{folder}"
    return os.path.join(os.readlink(f"/proc/{call.pid}/{link}"), name)
