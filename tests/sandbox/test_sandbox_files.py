import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy
import pytest
from machines import needs_namespaces, state_of
from sandboxing import LANDLOCK_ALONE, MACHINES, give_to_user, sandboxed, shell

from fsdp_conformance.spec.errors import SetupError

LARGE = 2**24


def fill(project, machine):
    for name in ("out/step-1/weights", "out/step-2/weights", "log.txt", "../elsewhere/best"):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(f"{name}\n")
    (project / "large.bin").write_bytes(b"\1" * LARGE)
    (project / "out/latest").symlink_to("step-2")
    (project / "absolute").symlink_to(project / "out")
    give_to_user(project, machine)
    return state_of(project.parent)


@pytest.mark.parametrize("machine", [*MACHINES, LANDLOCK_ALONE])
def test_a_run_sees_its_own_changes_and_nobody_else_does(project, machine):
    before = fill(project, machine)

    def run(view):
        os.rename("out/step-2", "out/kept")
        with tarfile.open("out.tar", "w") as archive:
            archive.add("out")
        return shell(
            "set -e; rm -rf absolute/step-1; echo more >> log.txt; chmod 600 log.txt;"
            "ln -sfn kept out/latest;"
            "mkdir -p runs/today; cd runs/today; echo new > ../../out/latest/weights; cd ../..;"
            "cat log.txt out/kept/weights; ls out; tar tf out.tar | grep -c weights"
        )

    ran = sandboxed(run, project, machine)
    assert ran.result.split() == ["log.txt", "more", "new", "kept", "latest", "2"]
    assert ("on a copy" in ran.description) == ("namespaces" in machine)
    assert state_of(project.parent) == before
    assert {"log.txt": True, "out.tar": True, "out/kept/weights": True}.items() <= ran.changes.items()
    assert ran.changes["out/step-1"] is False and "large.bin" not in ran.changes


@pytest.mark.parametrize("machine", MACHINES)
def test_no_way_of_naming_a_file_changes_it(project, machine):
    before = fill(project, machine)
    real, memory = project.parent / "elsewhere", tempfile.NamedTemporaryFile(dir="/dev/shm")  # noqa: SIM115
    os.chmod(memory.name, 0o666)
    deeds = (
        "touch {}",
        "chmod 0 {}",
        "truncate -s 1 {}",
        "echo x >> {}",
        "ln {} hard && echo x > hard",
        "rm {}",
    )
    paths = (real / "best", project / "log.txt", "../elsewhere/best", "large.bin", memory.name)
    program = "\n".join(deed.format(path) for path in paths for deed in deeds)
    with memory:
        sandboxed(
            lambda view: shell(f"{program}; mv {real} moved; mkdir ~/new; rm -rf {project}"), project, machine
        )
        assert os.path.getsize(memory.name) == 0 and os.stat(memory.name).st_mode & 0o777 == 0o666
    assert state_of(project.parent) == before


@pytest.mark.parametrize("machine", ["namespaces", "namespaces landlock"])
def test_a_copy_lets_the_run_write_to_large_files_and_named_folders(project, machine):
    before = fill(project, machine)
    real = project.parent / "elsewhere"

    def run(view):
        assert view.translate(sys.executable) == sys.executable
        named = view.translate(f"--out={real}").partition("=")[2]
        return shell(
            f"echo 1 > large.bin; echo 2 > {named}/best; echo 3 > ~/rc; cat large.bin ../elsewhere/best ~/rc;"
            f"echo 4 > {real}/best"
        )

    ran = sandboxed(run, project, machine)
    assert ran.result.split()[:3] == ["1", "2", "3"] and "Read-only" in ran.result
    assert ran.refusals == [f"change {real}/best"]
    assert state_of(project.parent) == before


@pytest.mark.parametrize("machine", [MACHINES[0], MACHINES[2]])
def test_a_mapped_data_set_is_copied_only_if_it_is_written(project, machine):
    before = fill(project, machine)
    ran = sandboxed(lambda view: int(numpy.memmap("large.bin")[-1]), project, machine)
    assert (ran.result, ran.scratch_bytes) == (1, 0)

    def write(view):
        array = numpy.memmap("large.bin", offset=5000)
        array[1] = 7
        array.flush()
        return Path("large.bin").read_bytes()[5000:5003]

    assert sandboxed(write, project, machine).result == b"\1\7\1"
    assert state_of(project.parent) == before


@pytest.mark.parametrize("machine", MACHINES)
def test_downloads_last_and_nothing_in_a_cache_is_lost(project, machine):
    hub = project.parent / "home/.cache/huggingface/hub"
    hub.mkdir(parents=True)
    for name in ("old", "replaced"):
        (hub / name).write_text(name)
    give_to_user(project, machine)
    program = (
        "cd ~/.cache/huggingface/hub; rm old; echo x > replaced; mkdir m; echo y > m/new; ln -s new m/link"
    )
    ran = sandboxed(lambda view: shell(f"{program}; touch m/half.incomplete ../token"), project, machine)
    assert not ran.result
    found = {str(path.relative_to(hub)): path.read_text() for path in hub.parent.rglob("*") if path.is_file()}
    assert found == {"old": "old", "replaced": "replaced", "m/new": "y\n", "m/link": "y\n"}


def test_a_cache_variable_that_names_the_folder_keeps_nothing_of_it(project):
    sandboxed(lambda view: shell("touch saved"), project, variables={"HF_HUB_CACHE": str(project)})
    assert not list(project.iterdir())


@pytest.mark.parametrize("machine", [*MACHINES[::2], LANDLOCK_ALONE])
def test_a_run_cannot_end_other_processes_and_leaves_none(project, machine):
    with subprocess.Popen(["sleep", "60"]) as live_run:
        reader, writer = os.pipe()

        def run(view):
            subprocess.Popen("setsid sleep 60 &", shell=True, pass_fds=[writer]).wait()
            return shell(f"kill -9 {live_run.pid}")

        told = sandboxed(run, project, machine).result
        os.close(writer)
        os.set_blocking(reader, False)
        assert os.read(reader, 1) == b""  # it would raise while the detached process held the other end
        assert "kill" in told and live_run.poll() is None
        live_run.kill()


def test_a_machine_without_any_isolation_runs_nothing_unless_asked_to(project):
    machine = "namespaces landlock guard"
    with pytest.raises(SetupError, match=r"cannot keep the script from changing your files.*--in-place"):
        sandboxed(lambda view: shell("touch ran"), project, machine)
    sandboxed(lambda view: shell("touch repeated"), project, machine, is_first=False, in_place=True)
    assert not list(project.iterdir())
    sandboxed(lambda view: shell("touch ran"), project, machine, in_place=True)
    assert (project / "ran").exists()


@needs_namespaces
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount")
@pytest.mark.parametrize("machine", ["", "unprivileged"])
def test_mounts_below_the_folder_are_covered_too(project, machine):
    (project / "data, v:2").mkdir()
    before = fill(project, machine)
    program = f"""
import subprocess, sandboxing, pathlib
subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=777", "none", "data, v:2"], check=True)
pathlib.Path("data, v:2/shard").write_text("shard")
deed = "cat data*/shard; rm -r data*/shard out/step-1; echo x >> log.txt; ls data* | wc -l"
ran = sandboxing.sandboxed(lambda view: sandboxing.shell(deed), pathlib.Path.cwd(), {machine!r})
print(ran.result.strip(), "copy-on-write" in ran.description, pathlib.Path("data, v:2/shard").exists())
"""
    path = os.pathsep.join(map(str, Path(__file__).parents[:2]))
    words = ["unshare", "--mount", sys.executable, "-c", program]
    done = subprocess.run(
        words, cwd=project, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert done.stdout.split() == ["shard0", "True", "True"], done.stderr
    assert state_of(project.parent) == before
