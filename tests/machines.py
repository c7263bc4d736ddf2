"""Makes this process, and what it starts, see a machine that forbids some kinds of isolation."""

import errno
import functools
import os
import stat
import subprocess

import pytest

from fsdp_conformance.sandbox import landlock, seccomp

_LANDLOCK = 444


def forbid(*kinds):
    """As a container's seccomp profile does."""
    seccomp.NUMBERS["landlock"] = _LANDLOCK
    calls = {"namespaces": "unshare", "landlock": "landlock", "guard": "seccomp"}
    if kinds:
        assert seccomp.hold({}, {calls[kind]: errno.EPERM for kind in kinds}) is not None


@functools.cache
def has_namespaces():
    return subprocess.run(["unshare", "--user", "--map-root-user", "--mount", "true"]).returncode == 0


needs_namespaces = pytest.mark.skipif(not has_namespaces(), reason="this machine forbids namespaces")
needs_landlock = pytest.mark.skipif(landlock.version() < landlock.COMPLETE_SINCE, reason="needs Landlock")


def state_of(folder, left_out=()):
    """All that could tell whether anything below `folder` was touched."""
    state = {}
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name not in left_out]
        for path in (os.path.join(parent, name) for name in (*folders, *files) if name not in left_out):
            facts = os.lstat(path)
            content = os.readlink(path) if stat.S_ISLNK(facts.st_mode) else None
            if stat.S_ISREG(facts.st_mode):
                with open(path, "rb") as file:
                    content = hash(file.read())
            state[path] = facts.st_mode, facts.st_mtime_ns, facts.st_ctime_ns, facts.st_ino, content
    return state
