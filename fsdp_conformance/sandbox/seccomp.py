"""Has the kernel hold chosen system calls of a process tree until another process has ruled on them."""

import ctypes
import errno
import fcntl
import os
import platform
import struct
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fsdp_conformance.sandbox import kernel

_SAME_EVERYWHERE = {"io_uring_setup": 425, "openat2": 437, "fchmodat2": 452}
_X86 = """
open 2 connect 42 sendto 44 kill 62 truncate 76 rename 82 mkdir 83 rmdir 84 creat 85 link 86 unlink 87
symlink 88 chmod 90 fchmod 91 chown 92 fchown 93 lchown 94 utime 132 mknod 133 setxattr 188 lsetxattr 189
fsetxattr 190 removexattr 197 lremovexattr 198 fremovexattr 199 utimes 235 openat 257 mkdirat 258 mknodat 259
fchownat 260 futimesat 261 unlinkat 263 renameat 264 linkat 265 symlinkat 266 fchmodat 268 unshare 272
utimensat 280 renameat2 316 seccomp 317"""
_ARM = """setxattr 5 lsetxattr 6 fsetxattr 7 removexattr 14 lremovexattr 15 fremovexattr 16 mknodat 33
mkdirat 34 unlinkat 35 symlinkat 36 linkat 37 renameat 38 truncate 45 fchmod 52 fchmodat 53 fchownat 54
fchown 55 openat 56 utimensat 88 unshare 97 kill 129 connect 203 sendto 206 renameat2 276 seccomp 277"""
_ARCHITECTURE, _TABLE = {"x86_64": (0xC000003E, _X86), "aarch64": (0xC00000B7, _ARM)}.get(
    platform.machine(), (0, "")
)
NUMBERS = dict(zip(_TABLE.split()[::2], map(int, _TABLE.split()[1::2]), strict=True)) | _SAME_EVERYWHERE
_NAMES = {number: name for name, number in NUMBERS.items()}

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY, _FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000
_SET_FILTER, _WITH_LISTENER = 1, 8
_RECEIVE, _ANSWER, _CONTINUE = 0xC0502100, 0xC0182101, 1
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_LONGEST_PATH = 4096


@dataclass(frozen=True)
class SystemCall:
    name: str
    pid: int
    arguments: tuple[int, ...]

    def memory(self, argument: int, size: int = _LONGEST_PATH) -> bytes:
        with open(f"/proc/{self.pid}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, self.arguments[argument])

    def integer(self, argument: int) -> int:
        return ctypes.c_int(self.arguments[argument]).value


def hold(held: Mapping[str, tuple[int, int] | None], refused: Mapping[str, int]) -> int | None:
    """Returns the descriptor to `answer` on, or `None` if this machine does not allow it.

    Args:
        held: For each call, `None`, or an argument's position and the bits of which it must have one.
        refused: The calls that always fail, with their error numbers.
    """
    if sys.platform != "linux" or not _ARCHITECTURE or not _may_read_descendants():
        return None
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _ARCHITECTURE), (_RETURN, 0, 0, _ALLOW), (_LOAD, 0, 0, 0)]
    for name in NUMBERS.keys() & {*held, *refused}:
        block = [(_RETURN, 0, 0, _FAIL | refused[name] if name in refused else _NOTIFY)]
        if condition := held.get(name):
            test = [(_LOAD, 0, 0, 16 + 8 * condition[0]), (_IF_ANY_BIT, 0, 1, condition[1])]
            block = [*test, *block, (_RETURN, 0, 0, _ALLOW)]
        program += [(_IF_EQUAL, 0, len(block), NUMBERS[name]), *block]
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    description = struct.pack("HP", len(program), ctypes.addressof(code))
    try:
        kernel.give_up_new_privileges()
        return kernel.call(
            "syscall", NUMBERS["seccomp"], _SET_FILTER, _WITH_LISTENER * bool(held), description
        )
    except OSError:
        return None


def answer(listener: int, rule: Callable[[SystemCall], int]) -> None:
    """`rule` returns the error number with which the next call fails, or 0 to let it go on."""
    notification = bytearray(_NOTIFICATION.size)
    with suppress(FileNotFoundError):  # the caller has gone
        fcntl.ioctl(listener, _RECEIVE, notification)
        key, pid, _, number, _, _, *arguments = _NOTIFICATION.unpack(notification)
        try:
            error = rule(SystemCall(_NAMES[number], pid, tuple(arguments)))
        except OSError as obstacle:
            error = obstacle.errno or errno.EACCES
        fcntl.ioctl(listener, _ANSWER, struct.pack("QqiI", key, 0, -error, 0 if error else _CONTINUE))


def _may_read_descendants() -> bool:
    setting = Path("/proc/sys/kernel/yama/ptrace_scope")
    is_new_enough = tuple(map(int, platform.release().partition("-")[0].split(".")[:2])) >= (5, 5)
    return is_new_enough and (not setting.exists() or int(setting.read_text()) < 2)
