"""Compiles the device's C++ library on first use, and caches it."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

SOURCE_DIR = Path(__file__).parent / "csrc"
CACHE_VARIABLE = "FSDP_CONFORMANCE_CACHE"

# NDEBUG must match torch: it changes the layout of some of its classes.
_FLAGS = ("-std=c++20", "-O1", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility-inlines-hidden", "-w")
_COMPILERS = ("c++", "g++", "clang++")
_GET_A_COMPILER = "install a C++20 compiler (Debian and Ubuntu: `apt install g++`) or name one in CXX"
_OUTPUT_LINES_SHOWN = 30


class SimBuildError(RuntimeError):
    """The simulated device cannot be built or loaded here. The message gives cause and remedy."""


def print_to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def cache_dir() -> Path:
    if chosen := os.environ.get(CACHE_VARIABLE, "").strip():
        return Path(chosen).expanduser().absolute()
    return user_cache_path("fsdp-conformance")


def library_path(source_dir: Path = SOURCE_DIR) -> Path:
    """Where the library for this source and this build of torch is cached."""
    import torch

    digest = hashlib.sha256(repr((_FLAGS, torch.version.git_version, platform.machine())).encode())
    for source in sorted([*source_dir.glob("*.h"), *source_dir.glob("*.cpp")]):
        digest.update(source.name.encode() + b"\0" + source.read_bytes())
    return cache_dir() / f"sim-torch{torch.__version__}-{digest.hexdigest()[:16]}" / "libsim.so"


def check_buildable(source_dir: Path = SOURCE_DIR) -> None:
    """Raise `SimBuildError` if the library is not cached and a build is bound to fail."""
    library = library_path(source_dir)
    if os.path.isfile(library):
        return
    _find_compiler()
    existing = next(folder for folder in library.parents if os.path.exists(folder))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise _cache_error(f"{existing} is not a writable folder")


def build(progress: Callable[[str], None] = print_to_stderr, source_dir: Path = SOURCE_DIR) -> Path:
    """Return the library's path, compiling it first unless it is cached."""
    check_buildable(source_dir)
    library = library_path(source_dir)
    if library.is_file():
        return library
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        # The kernel releases this lock when its holder dies, so a killed build blocks nobody.
        lock = FileLock(library.with_name("build.lock"))
        try:
            lock.acquire(timeout=0)
        except Timeout:
            progress("fsdp-conformance: waiting for another process to build the sim device")
            lock.acquire()
        try:
            if not library.is_file():
                _compile(source_dir / "sim.cpp", library, progress)
        finally:
            lock.release()
    except OSError as error:
        raise _cache_error(str(error)) from error
    return library


def _cache_error(cause: str) -> SimBuildError:
    return SimBuildError(
        f"the sim device cannot be cached: {cause}; set {CACHE_VARIABLE} to a writable folder"
    )


def _find_compiler() -> list[str]:
    if chosen := os.environ.get("CXX", "").strip():
        try:
            command = [chosen] if shutil.which(chosen) else shlex.split(chosen)
        except ValueError:
            command = [chosen]
        if not shutil.which(command[0]):
            raise SimBuildError(f"CXX is {chosen!r}, which is not a program on PATH; {_GET_A_COMPILER}")
        return command
    for name in _COMPILERS:
        if shutil.which(name):
            return [name]
    raise SimBuildError(f"the sim device must be compiled, and no C++ compiler was found; {_GET_A_COMPILER}")


def _torch_flags() -> list[str]:
    import torch

    root = Path(torch.__file__).parent
    return [
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        f"-isystem{root / 'include'}",
        f"-L{root / 'lib'}",
        "-lc10",
        "-ltorch_cpu",
    ]


def _compile(source: Path, library: Path, progress: Callable[[str], None]) -> None:
    for leftover in library.parent.glob("partial-*"):
        shutil.rmtree(leftover, ignore_errors=True)
    progress(f"fsdp-conformance: building the sim device in {library.parent} (once; up to a minute or two)")
    started = time.monotonic()
    # The library gets its name only when it is whole. The compiler of a killed build may still be running,
    # so each build writes to a folder of its own.
    with tempfile.TemporaryDirectory(prefix="partial-", dir=library.parent) as scratch:
        output = Path(scratch) / library.name
        _run_compiler([*_find_compiler(), *_FLAGS, str(source), "-o", str(output), *_torch_flags()])
        if not output.is_file():
            raise SimBuildError(f"the compiler wrote no library for the sim device; {_GET_A_COMPILER}")
        output.replace(library)
    progress(f"fsdp-conformance: built the sim device in {time.monotonic() - started:.0f} s")


def _run_compiler(command: list[str]) -> None:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise SimBuildError(f"{command[0]} cannot be started ({error}); {_GET_A_COMPILER}") from error
    if result.returncode != 0:
        output = (result.stdout + result.stderr).splitlines()[:_OUTPUT_LINES_SHOWN]
        summary = f"compiling the sim device failed with status {result.returncode}"
        advice = f"if the compiler is too old, {_GET_A_COMPILER}"
        raise SimBuildError("\n".join([f"{summary}; {advice}", shlex.join(command), *output]))
