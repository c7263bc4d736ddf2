"""A temporary folder that is removed however this process ends."""

import fcntl
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fsdp_conformance.spec.errors import SetupError

_PREFIX = "fsdp-check-"
#: An overlay leaves folders that their owner may not enter. Neither command follows links.
_REMOVE = 'chmod -R u+rwx "$FOLDER" 2>/dev/null; rm -rf "$FOLDER"'


@contextmanager
def scratch_folder() -> Iterator[Path]:
    try:
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
    except OSError as error:
        raise SetupError(f"Cannot make a temporary folder: {error}. Set TMPDIR.") from None
    # Its input ends when this process and all its forks have, even by SIGKILL.
    with _shell(f"cat; {_REMOVE}", folder), (folder / "new").open("w") as lock:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
            (folder / "new").rename(folder / "lock")
            _remove_abandoned(folder.parent)
        yield folder


def remove(folder: Path) -> None:
    _shell(_REMOVE, folder).communicate()


def _shell(program: str, folder: Path) -> "subprocess.Popen[bytes]":
    variables = {"PATH": os.defpath + os.pathsep + os.getenv("PATH", ""), "FOLDER": str(folder)}
    return subprocess.Popen(
        ["sh", "-c", program],
        env=variables,
        cwd="/",
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def _remove_abandoned(parent: Path) -> None:
    """A power cut, or the end of a whole container, leaves one behind."""
    for path in parent.glob(f"{_PREFIX}*/lock"):
        with suppress(OSError), path.open("r+") as lock:
            if path.stat().st_uid == os.geteuid() and not path.parent.is_symlink():
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                remove(path.parent)
