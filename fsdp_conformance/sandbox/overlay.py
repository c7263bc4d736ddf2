"""A copy-on-write view of the whole file system: a mount namespace with an overlay on each mount."""

import os
import re
import shutil
import stat
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

from fsdp_conformance.sandbox import kernel
from fsdp_conformance.sandbox.view import FileChange, View, entries_of, is_untouched_copy, is_within

_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 0x1, 0x20, 0x1000, 0x4000, 0x40000
#: A user namespace may not clear these, and `statvfs` numbers them as `mount` does.
_LOCKED_FLAGS = 0x2 | 0x4 | 0x8
#: The first can rename folders, and takes root. `volatile` spares the disk a sync at the end.
_OPTIONS = ("redirect_dir=on,metacopy=off,index=off,volatile", "userxattr,volatile")
_SHARED_MEMORY = "/dev/shm"
_SMALL_FILE = 4 * 2**20
_MOST_ENTRIES = 5000


class OverlayView(View):
    """Args:
    places: Paths that the run is likely to write to, beside the current folder.
    """

    description = "in a private copy-on-write view of the file system, which is thrown away"

    def __init__(self, folder: Path, shared: Path, places: Iterable[str]) -> None:
        super().__init__(folder, shared)
        self._start, self._root = os.getcwd(), str(folder / "root")
        self._places = [os.path.realpath(each) for each in (self._start, tempfile.gettempdir(), *places)]
        self._numbers = count()
        self._mounts: dict[str, str] = {}
        self._foreign: list[str] = []

    def prepare(self) -> None:
        self._foreign = list(self._with_foreign_owners()) if os.geteuid() else []
        try:
            # With processes of its own, the run cannot signal the user's, and none of its own outlives it.
            kernel.unshare(kernel.NEW_PROCESSES)
        except OSError as error:
            raise kernel.Unavailable(f"namespaces are not allowed ({error.strerror or error})") from None

    def enter(self, *, is_guarded: bool) -> None:
        try:
            kernel.call("unshare", kernel.NEW_MOUNTS)
            _mount(None, "/", None, _RECURSIVE | _PRIVATE)
            self._mounts = _mount_table()
            os.mkdir(self._root)
            self._show("/")
            os.makedirs(self._root + str(self.shared), exist_ok=True)
            _mount(str(self.shared), self._root + str(self.shared), None, _BIND)
            os.chroot(self._root)
            os.chdir(self._start)
        except OSError as error:
            raise kernel.Unavailable(f"overlays cannot be mounted ({error.strerror or error})") from None

    def changes(self) -> Iterator[FileChange]:
        for note in self.folder.glob("*/shows"):
            upper, shown = note.with_name("upper"), note.readlink()
            for parent, folders, files in os.walk(upper):
                for own in (Path(parent, name) for name in (*files, *folders)):
                    path, mode = shown / own.relative_to(upper), own.lstat().st_mode
                    if stat.S_ISCHR(mode):  # how an overlay notes a removal
                        yield FileChange(path, None)
                    elif (stat.S_ISREG(mode) or stat.S_ISLNK(mode)) and not is_untouched_copy(own, path):
                        yield FileChange(path, own)
                    elif stat.S_ISDIR(mode) and _was_made_anew(own):
                        gone = (entry for entry in entries_of(path) if not os.path.lexists(own / entry.name))
                        yield from (FileChange(Path(entry.path), None) for entry in gone)

    def _show(self, path: str) -> None:
        target = self._root + path
        if path == "/proc":
            _mount("proc", target, "proc", _LOCKED_FLAGS)
        elif path in ("/dev", "/sys"):
            _mount(path, target, None, _BIND | _RECURSIVE)
            if path == "/dev" and os.path.isdir(_SHARED_MEMORY):
                self._show_shared_memory()
        elif self._mounts.get(path) == "autofs":  # looking into it would mount it
            pass
        elif not os.path.isdir(path):
            _bind_read_only(path, target)
        else:
            self._show_folder(path)

    def _show_folder(self, path: str) -> None:
        below = [each for each in self._mounts if each != path and is_within(each, path)]
        nearest = [each for each in below if not any(is_within(each, o) and each != o for o in below)]
        try:
            self._overlay(path, self._new_layer(path))
        except OSError:
            if nearest:  # In a user namespace, an overlay may not uncover what these mounts hide.
                self._show_entries(path)
            elif is_within(self._start, path):
                raise
            else:
                _bind_read_only(path, self._root + path)
            return
        for each in nearest:
            # A mount that is hidden, stale or another user's shows as the empty folder beneath it.
            with ExitStack() if is_within(self._start, each) or each == "/proc" else suppress(OSError):
                self._show(each)

    def _show_entries(self, path: str) -> None:
        """A new folder with a view of each entry of `path`."""
        upper = self._new_layer(path) / "upper"
        _mount(str(upper), self._root + path, None, _BIND)
        for entry in entries_of(path):
            own = upper / entry.name
            with ExitStack() if is_within(self._start, entry.path) else suppress(OSError):
                if entry.is_dir(follow_symlinks=False):
                    own.mkdir(exist_ok=True)
                    self._show(entry.path)
                elif entry.is_symlink() or (entry.is_file() and entry.stat().st_size <= _SMALL_FILE):
                    shutil.copy2(entry.path, own, follow_symlinks=False)
                elif entry.is_file():
                    own.touch()
                    shutil.copystat(entry.path, own)
                    self._show(entry.path)

    def _show_shared_memory(self) -> None:
        """Its layer is in memory too, since a device cannot pin the pages of a file on disk."""
        layer = self.folder / "memory"
        layer.mkdir()
        _mount("tmpfs", str(layer), "tmpfs", 0)
        for name in ("upper", "work"):
            (layer / name).mkdir()
        try:
            self._overlay(_SHARED_MEMORY, layer)
        except OSError:
            _mount(str(layer / "upper"), self._root + _SHARED_MEMORY, None, _BIND)

    def _new_layer(self, path: str) -> Path:
        layer = self.folder / str(next(self._numbers))
        (layer / "work").mkdir(parents=True)
        (layer / "upper").mkdir()
        (layer / "shows").symlink_to(path)
        return layer

    def _overlay(self, path: str, layer: Path) -> None:
        upper = layer / "upper"
        for each in self._foreign:
            if is_within(each, path):
                with suppress(OSError):
                    _copy_up(each, upper / os.path.relpath(each, path))
        upper.chmod(stat.S_IMODE(os.stat(path).st_mode) | stat.S_IRWXU)
        with ExitStack() as stack:
            # By descriptor, since the options have no way to quote every path.
            folders = ""
            for name, folder in {
                "lowerdir": Path(path),
                "upperdir": upper,
                "workdir": layer / "work",
            }.items():
                stack.callback(os.close, descriptor := os.open(folder, os.O_PATH))
                folders += f"{name}=/proc/self/fd/{descriptor},"
            try:
                _mount("overlay", self._root + path, "overlay", 0, folders + _OPTIONS[0])
            except OSError:
                _mount("overlay", self._root + path, "overlay", 0, folders + _OPTIONS[1])

    def _with_foreign_owners(self) -> Iterator[str]:
        """In a user namespace, the kernel does not copy up what has another user or group."""
        for place in self._places:
            yield from (str(each) for each in (Path(place), *Path(place).parents) if each.is_dir())
        waiting = deque(place for place in self._places if place != os.path.realpath(tempfile.gettempdir()))
        seen = 0
        while waiting and seen < _MOST_ENTRIES:
            for entry in entries_of(waiting.popleft()):
                seen += 1
                with suppress(OSError):
                    facts, is_folder = entry.stat(follow_symlinks=False), entry.is_dir(follow_symlinks=False)
                    if is_folder and not entry.name.startswith("."):
                        waiting.append(entry.path)
                    is_foreign = (facts.st_uid, facts.st_gid) != (os.geteuid(), os.getegid())
                    is_small = stat.S_ISREG(facts.st_mode) and facts.st_size <= _SMALL_FILE // 16
                    if is_foreign and (is_folder or is_small) and os.access(entry.path, os.W_OK):
                        yield entry.path


def _was_made_anew(folder: Path) -> bool:
    return any(name.endswith(".overlay.opaque") for name in os.listxattr(folder))


def _copy_up(path: str, own: Path) -> None:
    (own if os.path.isdir(path) else own.parent).mkdir(parents=True, exist_ok=True)
    if os.path.isdir(path):
        shutil.copystat(path, own)
        own.chmod(stat.S_IMODE(own.stat().st_mode) | stat.S_IRWXU)
    else:
        shutil.copy2(path, own)


def _mount(source: str | None, target: str, kind: str | None, flags: int, options: str | None = None) -> None:
    words = [None if word is None else os.fsencode(word) for word in (source, target, kind, options)]
    kernel.call("mount", *words[:3], flags, words[3])


def _bind_read_only(path: str, target: str) -> None:
    flags = _BIND | _REMOUNT | _READ_ONLY | os.statvfs(path).f_flag & _LOCKED_FLAGS
    _mount(path, target, None, _BIND)
    try:
        _mount(None, target, None, flags)
    except OSError:
        kernel.call("umount", os.fsencode(target))  # it must never stay writable
        raise


def _mount_table() -> dict[str, str]:
    """The type of the file system at each mount point."""
    table = {}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        point = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), line.split()[4])
        table[os.fsdecode(point)] = os.fsdecode(line.partition(b" - ")[2].split()[0])
    return table
