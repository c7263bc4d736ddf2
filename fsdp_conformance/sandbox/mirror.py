"""A view for machines without namespaces: the run works on a copy, and all else is read-only.

The copy has the shape of the whole file system. What has not been copied is a link to the real thing, which
the guard has replaced by a copy before the run can change it.
"""

import json
import os
import re
import shutil
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from fsdp_conformance.sandbox import kernel, landlock
from fsdp_conformance.sandbox.view import FileChange, View, entries_of, is_untouched_copy, is_within

_SHARED_MEMORY = "/dev/shm"
_KERNEL_FOLDERS = ("/dev", "/proc", "/sys")
_SMALL_FILE, _MOST_BYTES, _MOST_ENTRIES = 2**20, 2**27, 10_000
_MOST_LINKS = 40
_PATH_IN_WORD = re.compile(r"([^/]*=)?(/[^:,]*)")
_NAMES_A_PLACE = re.compile(r"^PWD$|(^|_)(HOME|DIR|CACHE|ROOT|OUT|OUTPUT|FOLDER|FILE|\w+_PATH)$")
_NAMES_SOFTWARE = re.compile(r"LD_|PYTHON|PYENV|CONDA|CUDA|JAVA|SSL_|TMP")


class MirrorView(View):
    """Args:
    caches: Folders for downloads, which libraries reach by their resolved paths.
    may_be_unprotected: The user has accepted that the script changes real files.
    """

    description = "on a copy of this folder, which is thrown away; all other files are read-only"
    needs_file_guard = True

    def __init__(self, folder: Path, shared: Path, caches: Iterable[Path], may_be_unprotected: bool) -> None:
        super().__init__(folder, shared)
        self._start, self._root, self._temporary = os.getcwd(), str(folder / "fs"), str(folder / "tmp")
        self._caches, self._may_be_unprotected = list(caches), may_be_unprotected
        self._others_in_memory = {entry.path for entry in entries_of(_SHARED_MEMORY)}
        self._own_in_memory: set[str] = set()

    def prepare(self) -> None:
        os.mkdir(self._temporary)
        copied = self._copy(self._start, _SMALL_FILE)
        (self.folder / "copied.json").write_text(json.dumps(copied))
        for cache in self._caches:
            self.translate(str(cache))

    def enter(self, *, is_guarded: bool) -> None:
        os.environ.update(self.translate_variables(os.environ), TMPDIR=self._temporary)
        os.chdir(self._root + self._start)
        if landlock.version() < landlock.COMPLETE_SINCE:
            if not (is_guarded or self._may_be_unprotected):
                raise kernel.Unavailable("the kernel offers neither Landlock nor seccomp's notifications")
            return
        folders = filter(os.path.isdir, (str(self.folder), str(self.shared), _SHARED_MEMORY))
        landlock.allow_changes_only_in(folders, files_in=("/dev", "/proc"))

    def translate(self, word: str) -> str:
        copy = self._in_copy(word)
        named = self.untranslate(copy).rpartition("=")[2]
        # In full, since a script cannot list or remove a folder's folders while they are links.
        if copy != word and os.path.isdir(named) and not os.path.samefile(named, Path.home()):
            self._copy(os.path.realpath(named), 0)
        return copy

    def translate_variables(self, variables: Mapping[str, str]) -> dict[str, str]:
        places = {
            name for name in variables if _NAMES_A_PLACE.search(name) and not _NAMES_SOFTWARE.match(name)
        }
        return {name: self._in_copy(text) if name in places else text for name, text in variables.items()}

    def untranslate(self, text: str) -> str:
        return text.replace(self._root, "")

    def admits(self, path: str, *, follows_link: bool, keeps_content: bool) -> bool:
        if not is_within(path, _SHARED_MEMORY) and any(is_within(path, each) for each in _KERNEL_FOLDERS):
            return True
        path = self._resolve(path, follows_link, keeps_content)
        if is_within(path, self.folder) or is_within(path, self.shared):
            return True
        if is_within(path, _SHARED_MEMORY):
            top = os.path.join(*Path(path).parts[:4])
            if top != _SHARED_MEMORY and not os.path.lexists(top) and top not in self._others_in_memory:
                self._own_in_memory.add(top)
            return top == _SHARED_MEMORY or top in self._own_in_memory
        return is_within(path, "/dev")

    def changes(self) -> Iterator[FileChange]:
        for parent, folders, files in os.walk(self._root):
            for own in (Path(parent, name) for name in (*files, *folders)):
                path = Path(self.untranslate(str(own)))
                if (own.is_symlink() and not os.path.lexists(path)) or self._differs(own, path):
                    yield FileChange(path, own)
        copied = json.loads((self.folder / "copied.json").read_text())
        gone = {path for path in copied if not os.path.lexists(self._root + path)}
        yield from (FileChange(Path(path), None) for path in gone if os.path.dirname(path) not in gone)

    def clean_up(self) -> None:
        for path in self._own_in_memory:
            with suppress(OSError):
                shutil.rmtree(path) if os.path.isdir(path) else os.unlink(path)

    def _in_copy(self, word: str) -> str:
        if not (match := _PATH_IN_WORD.fullmatch(word)) or is_within(match[2], self.folder.parent):
            return word
        # An interpreter finds its environment by the path that it is started with.
        if os.path.isfile(match[2]) and os.access(match[2], os.X_OK):
            return word
        path = os.path.normpath(match[2])
        known = next(str(each) for each in (Path(path), *Path(path).parents) if os.path.isdir(each))
        if known == "/" or any(is_within(path, each) for each in _KERNEL_FOLDERS):
            return word
        self._open(os.path.realpath(known))
        return f"{match[1] or ''}{self._root}{path}{'/' * word.endswith('/')}"

    def _differs(self, own: Path, path: Path) -> bool:
        if own.is_symlink():
            return own.readlink() != path and not is_untouched_copy(own, path)
        return own.is_file() and not is_untouched_copy(own, path)

    def _resolve(self, path: str, follows_link: bool, keeps_content: bool) -> str:
        """As the kernel will, once the links to real things on the way have been replaced by copies."""
        place, parts, links = "/", deque(filter(None, path.split("/"))), 0
        while parts and links < _MOST_LINKS:
            parent, place = place, os.path.normpath(os.path.join(place, parts.popleft()))
            if not (os.path.islink(place) and (parts or follows_link)):
                continue
            target = os.readlink(place)
            if self._stands_in(place, target) and (os.path.isdir(target) or os.path.isfile(target)):
                self._replace_link(place, target, keeps_content or bool(parts))
            else:
                place, links = "/" if os.path.isabs(target) else parent, links + 1
                parts.extendleft(reversed(list(filter(None, target.split("/")))))
        return place

    def _stands_in(self, link: str, target: str) -> bool:
        is_real = os.path.isabs(target) and not is_within(target, self.folder.parent)
        return (
            is_real and is_within(link, self._root) and not any(is_within(target, k) for k in _KERNEL_FOLDERS)
        )

    def _replace_link(self, own: str, real: str, keeps_content: bool) -> None:
        draft = os.path.join(self.folder, f"draft-{os.getpid()}")
        if os.path.isdir(real):
            os.mkdir(draft)
            self._link_entries(real, draft)
            os.unlink(own)
        elif keeps_content:
            shutil.copy2(real, draft)
        else:
            Path(draft).touch()
        os.replace(draft, own)
        with suppress(OSError):
            if os.path.isdir(own):
                os.utime(own, ns=(os.stat(real).st_atime_ns, os.stat(real).st_mtime_ns))

    def _link_entries(self, real: str, own: str) -> None:
        for entry in entries_of(real):
            link = os.path.join(own, entry.name)
            if not entry.is_symlink():
                os.symlink(entry.path, link)
                continue
            target = os.readlink(entry.path)
            os.symlink(self._root + target if os.path.isabs(target) else target, link)
            shutil.copystat(entry.path, link, follow_symlinks=False)

    def _open(self, real: str) -> None:
        """Makes the copy of the folder `real` a folder, and those of its parents."""
        if not os.path.isdir(self._root):
            os.mkdir(self._root)
            self._link_entries("/", self._root)
        self._resolve(self._root + real, follows_link=True, keeps_content=True)

    def _copy(self, real: str, largest_file: int) -> list[str]:
        """Breadth first and within limits, so that a data set in there is not copied. Lists what it saw."""
        waiting, seen, room = deque([real]), list[str](), _MOST_BYTES
        times = {}
        while waiting and len(seen) < _MOST_ENTRIES:
            self._open(folder := waiting.popleft())
            with suppress(OSError):
                times[self._root + folder] = os.stat(folder)
            for entry in entries_of(folder):
                seen.append(entry.path)
                own = self._root + entry.path
                with suppress(OSError):  # it is unreadable, or a live run has just removed it
                    if entry.is_dir(follow_symlinks=False):
                        waiting += [] if self._is_left_out(entry) else [entry.path]
                    elif entry.is_file(follow_symlinks=False) and entry.stat().st_size <= min(
                        largest_file, room
                    ):
                        room -= entry.stat().st_size
                        self._resolve(own, follows_link=True, keeps_content=True)
        for own, facts in times.items():  # scripts find their newest checkpoint by these
            with suppress(OSError):
                os.utime(own, ns=(facts.st_atime_ns, facts.st_mtime_ns))
        return seen

    def _is_left_out(self, folder: os.DirEntry[str]) -> bool:
        is_environment = any(os.path.exists(f"{folder.path}/{mark}") for mark in ("pyvenv.cfg", "conda-meta"))
        is_ours = folder.path == str(self.folder.parent) or folder.path in _KERNEL_FOLDERS
        return is_environment or is_ours or folder.name == ".git"
