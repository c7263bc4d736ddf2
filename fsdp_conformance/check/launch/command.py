"""Runs a user's command until it asks for its ranks."""

import json
import os
import shutil
import site
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from fsdp_conformance.check.launch import cluster_tools, hand_over
from fsdp_conformance.check.launch.hand_over import Notice, Orders
from fsdp_conformance.check.launch.lines import Command

#: A command that keeps printing, as a download does, gets this many times the patience.
_BUSY_FACTOR = 10
_KEPT_OUTPUT = 32 * 1024
_INSTALLED_HOOK = "fsdp_conformance_check.pth"


@dataclass(frozen=True)
class Answer:
    notice: Notice | None
    failure: str
    output: str


def ensure_startup_hook(shared: Path) -> None:
    """Python reads a .pth file only in its site folders, and a package on PYTHONPATH is in none."""
    if not any(
        Path(folder, _INSTALLED_HOOK).exists()
        for folder in (*site.getsitepackages(), site.getusersitepackages())
    ):
        (shared / "site").mkdir(exist_ok=True)
        shutil.copy(Path(__file__).with_name("startup.pth"), shared / "site" / "sitecustomize.py")
        os.environ["PYTHONPATH"] = os.pathsep.join(
            filter(None, (str(shared / "site"), os.getenv("PYTHONPATH")))
        )


def ask_command(
    command: Command,
    device: str,
    device_count: int,
    timeout: float,
    shared: Path,
    gives_up: Callable[[], bool],
) -> Answer:
    """The command is left waiting, since the ranks may need what it has started."""
    folder = Path(tempfile.mkdtemp(dir=shared))
    notice, log = folder / "notice.json", folder / "output"
    orders = Orders(str(notice), device, device_count, os.path.realpath(sys.prefix), command.own_launcher)
    variables = os.environ | {hand_over.VARIABLE: json.dumps(asdict(orders))}
    variables |= cluster_tools.provide(folder, command.words, device)
    with log.open("ab") as output:
        process = subprocess.Popen(
            ["env", *_with_interpreter(command.words, variables["PATH"])],
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    failure = _await(notice, process, log, timeout, gives_up)
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _KEPT_OUTPUT))
        printed = file.read().decode(errors="replace")
    told = None if failure else Notice(**json.loads(notice.read_text()))
    return Answer(told, told.obstacle if told else failure, printed)


def _with_interpreter(words: tuple[str, ...], path: str) -> list[str]:
    """A shell script is often not executable, and often named without its folder."""
    is_script = os.path.isfile(words[0]) and not shutil.which(words[0], path=path)
    return ["bash", *words] if is_script else list(words)


def _await(
    notice: Path, process: "subprocess.Popen[bytes]", log: Path, timeout: float, gives_up: Callable[[], bool]
) -> str:
    started = last_heard = time.monotonic()
    printed = 0
    while not notice.exists():
        now, size = time.monotonic(), log.stat().st_size
        last_heard, printed = now if size > printed else last_heard, size
        if gives_up():
            return "It was interrupted."
        # With `nohup ... &`, the launcher outlives the shell.
        if process.poll() is not None and (process.returncode or not _has_members(process.pid)):
            return _ended_early(process.returncode)
        if now - last_heard > timeout or now - started > _BUSY_FACTOR * timeout:
            return (
                f"The command started no ranks in {now - started:.0f} s. If it is only slow, raise --timeout."
            )
        time.sleep(0.02)
    return ""


def _has_members(group: int) -> bool:
    with suppress(ChildProcessError):
        while os.waitpid(-group, os.WNOHANG)[0]:  # orphans, where this process adopts them
            pass
    try:
        os.killpg(group, 0)
    except OSError:
        return False
    return True


def _ended_early(status: int) -> str:
    advice = (
        "If it needs more GPUs, give `check --nproc-per-node N`. If it runs another Python environment, "
        "install fsdp-conformance there and run `check` from it."
    )
    return f"The command ended with status {status} before it started any ranks. {advice}"
