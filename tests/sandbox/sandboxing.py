"""Runs a function in the sandbox, from a forked process that stands for a user on some kind of machine."""

import ctypes
import multiprocessing
import os
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import machines
import pytest

from fsdp_conformance.sandbox.downloads import cache_folders, keep_downloads
from fsdp_conformance.sandbox.sandbox import Permissions, Sandbox
from fsdp_conformance.sandbox.scratch import scratch_folder

NOBODY = 65534
_SET_DUMPABLE = 4
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
MACHINES = [
    pytest.param("", marks=machines.needs_namespaces, id="overlay"),
    pytest.param("unprivileged", marks=[machines.needs_namespaces, as_root], id="overlay_unprivileged"),
    pytest.param("namespaces", id="copy"),
    pytest.param("namespaces unprivileged", marks=as_root, id="copy_unprivileged"),
    pytest.param("namespaces landlock", id="copy_without_landlock"),
]
LANDLOCK_ALONE = pytest.param(
    "namespaces guard", marks=machines.needs_landlock, id="copy_with_landlock_alone"
)


@dataclass
class Ran:
    result: object
    description: str
    changes: dict
    refusals: list
    scratch_bytes: int


def shell(program):
    done = subprocess.run(["bash", "-c", program], capture_output=True, text=True)
    return done.stdout + done.stderr


def sandboxed(function, folder, machine="", *, is_first=True, variables=None, **permissions):
    """`function` is given the view, and starts in `folder`."""
    global _call
    _call = lambda: _run(function, folder, machine.split(), is_first, variables or {}, permissions)  # noqa: E731
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_forked).result()


def _forked():
    return _call()


def _run(function, folder, lacks, is_first, variables, permissions):
    os.chdir(folder)
    os.environ.update(variables, HOME=str(folder.parent / "home"))
    for name in ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE"):
        os.environ.pop(name, None) if name not in variables else None
    if "unprivileged" in lacks:
        os.setgroups([NOBODY - 1])
        os.setresgid(NOBODY, NOBODY, NOBODY)
        os.setresuid(NOBODY, NOBODY, NOBODY)
        ctypes.CDLL(None).prctl(_SET_DUMPABLE, 1, 0, 0, 0)  # as after an exec
    machines.forbid(*(kind for kind in lacks if kind != "unprivileged"))
    with scratch_folder() as scratch:
        sandbox = Sandbox(scratch, Permissions(**permissions), [])
        with sandbox.run(function, is_first=is_first) as outcome:
            changes = list(outcome.view.changes())
            size = sum(each.content.lstat().st_size for each in changes if each.content)
            named = {os.path.relpath(each.path): each.content is not None for each in changes}
            keep_downloads(changes, cache_folders(os.environ, Path.cwd()))
    return Ran(outcome.result, sandbox.description, named, outcome.refusals, size)


@pytest.fixture
def project():
    """A user's folder, in a place that other users can reach, unlike pytest's."""
    with tempfile.TemporaryDirectory() as top:
        os.chmod(top, 0o755)
        for name in ("home", "project", "elsewhere"):
            Path(top, name).mkdir()
        yield Path(top, "project")


def give_to_user(project, machine):
    """The group is a second one of the user's, as in a lab's shared folder."""
    if "unprivileged" in machine:
        subprocess.run(["chown", "-R", f"{NOBODY}:{NOBODY - 1}", project.parent], check=True)
