"""What every Python process of a run is held to, and what it needs to feel at home in a view."""

import errno
import functools
import json
import mmap
import os
import shutil
import stat
import time
import weakref
from dataclasses import asdict, dataclass, field
from typing import Any

from fsdp_conformance.imports.patching import intercept, when_imported
from fsdp_conformance.sandbox import uploads

#: The installed .pth file looks for this variable when an interpreter starts.
VARIABLE = "FSDP_CONFORMANCE_SANDBOX"
_LARGE_FILE = 2**24


@dataclass(frozen=True)
class Restraints:
    network: str
    may_upload: bool
    is_in_view: bool
    #: Where trackers keep what they would have sent.
    records: str
    started: float = field(default_factory=time.time)

    def impose(self) -> None:
        """On this process, and through the environment on those that it starts."""
        os.environ[VARIABLE] = json.dumps(asdict(self))
        if self.network == "loopback":  # otherwise the client retries for minutes before it tries its cache
            os.environ["HF_HUB_OFFLINE"] = "1"
        if not self.may_upload:
            uploads.silence_trackers(self.records)
            uploads.pretend_hub_uploads()
        if self.network != "open":
            uploads.refuse_http_writes()
        if self.is_in_view:
            when_imported("numpy", functools.partial(_map_data_sets_privately, self.started))
            for name in ("rename", "replace"):
                intercept(os, name, _move_between_layers)


def impose_inherited() -> None:
    Restraints(**json.loads(os.environ[VARIABLE])).impose()


def _move_between_layers(rename: "functools.partial[None]", *paths: Any) -> None:
    """Without root, an overlay cannot rename a folder that it has not made. `mv` copies then, too."""
    try:
        rename()
    except OSError as error:
        if error.errno != errno.EXDEV or len(paths) != 2 or any(rename.keywords.values()):
            raise
        source, target = paths
        if stat.S_ISDIR(os.lstat(source).st_mode):
            if os.path.lexists(target):
                os.rmdir(target)
            shutil.copytree(source, target, symlinks=True)
            shutil.rmtree(source)
        else:
            if os.path.lexists(target):
                os.unlink(target)
            shutil.copy2(source, target, follow_symlinks=False)
            os.unlink(source)


def _map_data_sets_privately(started: float, numpy: Any) -> None:
    """NumPy maps files for writing by default, and a view copies a whole file that is opened so.

    A large file from before the run is mapped copy-on-write instead, and written to when it is flushed.
    """
    create, flush = numpy.memmap.__new__, numpy.memmap.flush
    places: weakref.WeakKeyDictionary[mmap.mmap, tuple[str, int]] = weakref.WeakKeyDictionary()

    def new(
        cls: type, filename: Any, dtype: Any = "uint8", mode: str = "r+", *args: Any, **kwargs: Any
    ) -> Any:
        facts = os.stat(filename) if isinstance(filename, str | os.PathLike) and mode == "r+" else None
        if facts is None or facts.st_size < _LARGE_FILE or facts.st_ctime >= started:
            return create(cls, filename, dtype, mode, *args, **kwargs)
        array = create(cls, filename, dtype, "c", *args, **kwargs)
        places[array._mmap] = os.path.abspath(filename), array.offset
        return array

    def write_back(array: Any) -> None:
        if array._mmap is None or (place := places.get(array._mmap)) is None:
            flush(array)
            return
        with open(place[0], "r+b") as file:
            file.seek(place[1] - place[1] % mmap.ALLOCATIONGRANULARITY)
            file.write(array._mmap)

    numpy.memmap.__new__, numpy.memmap.flush = staticmethod(new), write_back
