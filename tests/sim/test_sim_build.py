"""The build cache, on a tiny stand-in for the device's source."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fsdp_conformance import sim
from fsdp_conformance.sim import compiler


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv(compiler.CACHE_VARIABLE, str(tmp_path / "my cache"))
    monkeypatch.delenv("CXX", raising=False)
    folder = tmp_path / "source"
    folder.mkdir()
    (folder / "sim.cpp").write_text("int answer() { return 42; }")
    return folder


def test_importing_the_package_leaves_torch_alone():
    check = "import sys, fsdp_conformance.sim; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_concurrent_builds_compile_once(source):
    lines = []
    with ThreadPoolExecutor(3) as pool:
        (library,) = set(pool.map(lambda _: sim.build(lines.append, source), range(3)))
    assert library.read_bytes().startswith(b"\x7fELF")
    assert sum("building" in line for line in lines) == 1


def test_cached_library_needs_no_compiler(source, monkeypatch):
    library = sim.build(print, source)
    monkeypatch.setenv("PATH", "")
    assert sim.build(pytest.fail, source) == library


def test_cache_is_keyed_by_source_and_torch_version(source, monkeypatch):
    paths = {compiler.library_path(source)}
    (source / "part.h").write_text("")
    paths.add(compiler.library_path(source))
    monkeypatch.setattr(torch, "__version__", "9.9")
    paths.add(compiler.library_path(source))
    assert len(paths) == 3


def test_killed_build_leaves_nothing_in_the_way(source, tmp_path):
    killer = tmp_path / "killer"
    killer.write_text('#!/bin/sh\nwhile [ "$1" != -o ]; do shift; done\necho half > "$2"\nkill -9 $PPID\n')
    killer.chmod(0o755)
    script = "import sys, pathlib, fsdp_conformance.sim as sim; sim.build(print, pathlib.Path(sys.argv[1]))"
    killed = subprocess.run([sys.executable, "-c", script, source], env={**os.environ, "CXX": str(killer)})
    assert killed.returncode == -signal.SIGKILL
    library = sim.build(print, source)
    assert library.read_bytes().startswith(b"\x7fELF")
    assert not list(library.parent.glob("partial-*"))


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("PATH", "", "apt install g++"),
        ("CXX", "no-such-compiler -O2", "CXX is 'no-such-compiler -O2'"),
        (compiler.CACHE_VARIABLE, __file__, "not a writable folder"),
    ],
    ids=["no compiler", "wrong CXX", "cache is a file"],
)
def test_obstacle_is_explained(source, monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    assert message in sim.unavailable_reason()
    with pytest.raises(sim.SimBuildError) as raised:
        sim.build(print, source)
    assert message in str(raised.value)


def test_compiler_error_is_shown_and_not_cached(source):
    (source / "sim.cpp").write_text("#error out of order")
    with pytest.raises(sim.SimBuildError, match="out of order"):
        sim.build(print, source)
    assert not compiler.library_path(source).exists()


def test_slot_taken_by_a_vendor(monkeypatch):
    monkeypatch.setattr(torch._C, "_get_privateuse1_backend_name", lambda: "npu")
    assert "'npu' holds it" in sim.unavailable_reason()
    with pytest.raises(sim.SimBuildError, match="'npu' holds it"):
        sim.install()
