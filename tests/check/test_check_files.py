"""Nothing of the user's changes, and nothing of the check's stays, however it ends."""

import os
import signal
from pathlib import Path

import pytest
import torch
from checking import FSDP2, check, check_script, write_script
from inner_runs import InnerRun, wait_until
from machines import needs_namespaces, state_of

slow = pytest.mark.slow
MACHINES = [pytest.param((), marks=needs_namespaces, id="overlay"), pytest.param(("namespaces",), id="copy")]
OURS = ("reports", "output.txt", "tmp", "inductor", "training.py")
#: It resumes, keeps its last two checkpoints, replaces the model in `finally`, and moves into a dated folder.
CARELESS = """
    import pathlib, shutil, subprocess, sys
    import torch.distributed.checkpoint as dcp
    out = pathlib.Path("out").absolute()
    assert (out / "latest/weights").read_text() == "trained", "this run sees what another has written"
    os.makedirs(folder := f"runs/{time.time_ns()}")
    os.chdir(folder)
    subprocess.Popen("setsid sleep 600", shell=True)
    try:
        for step in range(3):
            train(1)
            dcp.save(model.state_dict(), checkpoint_id=out / f"step-{step}")
            if rank == 0:
                for old in sorted(out.glob("step-*"), key=os.path.getmtime)[:-2]:
                    shutil.rmtree(old)
                subprocess.run(f"cd {out}; rm -rf latest; ln -s step-{step} latest", shell=True, check=True)
                with open(out / "model.pt", "wb"):
                    time.sleep(600 * ("stalls" in sys.argv and step == 1))
            dist.barrier()
    finally:
        torch.save({}, out / "model.pt")
"""


def live_run(folder):
    for name in ("step-9000/weights", "step-9500/weights", "latest/weights", "model.pt"):
        (folder / "out" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "out" / name).write_text("trained")
    write_script(folder, FSDP2, CARELESS)
    return state_of(folder, OURS)


@pytest.mark.parametrize("forbidden", MACHINES)
def test_a_whole_check_changes_no_file_and_says_what_the_script_would_have(tmp_path, forbidden):
    before = live_run(tmp_path)
    checked = check(tmp_path, options="--keep-files reports/kept", target="small.py", forbidden=forbidden)
    assert checked.code == 0, checked.output
    assert {"gradients", "updates", "saves"} <= checked.with_verdict("pass").keys()
    assert state_of(tmp_path, OURS) == before
    assert "out/step-9000, out/step-9500; overwritten out/latest, out/model.pt" in checked.facts["files"]
    assert (tmp_path / "reports/kept/out/latest/.metadata").exists()
    assert torch.load(tmp_path / "reports/kept/out/model.pt") == {}


@pytest.mark.parametrize(
    ("number", "to_group"),
    [
        pytest.param(signal.SIGINT, True, id="ctrl_c"),
        pytest.param(signal.SIGKILL, False, id="kill_9"),
        pytest.param(signal.SIGKILL, True, id="kill_9_of_the_group", marks=slow),
        pytest.param(signal.SIGHUP, True, id="hang_up", marks=slow),
    ],
)
@pytest.mark.parametrize("forbidden", MACHINES)
def test_a_signal_in_the_middle_of_a_save_loses_and_leaves_nothing(tmp_path, forbidden, number, to_group):
    before = live_run(tmp_path)
    program = (
        f"import machines; machines.forbid(*{forbidden}); from fsdp_conformance.cli import main; exit(main())"
    )
    run = InnerRun(
        tmp_path, "-c", program, "check", "small.py", "stalls", PYTHONPATH=str(Path(__file__).parents[1])
    )

    def is_saving():
        found = (
            os.path.join(parent, "latest")
            for parent, _, names in os.walk(tmp_path / "tmp")
            if "model.pt" in names
        )
        return any(os.path.islink(link) and os.readlink(link) == "step-1" for link in found)

    assert wait_until(lambda: is_saving() or run.process.poll() is not None) and is_saving(), run.output
    assert any(process.name() == "sleep" for process in run.processes())
    (os.killpg if to_group else os.kill)(run.process.pid, number)
    assert run.finish().status == (-number if number == signal.SIGKILL else 130), run.output
    assert wait_until(lambda: not run.processes() and not any((tmp_path / "tmp").iterdir()), 30)
    assert state_of(tmp_path, OURS) == before


def test_in_place_the_first_run_writes_for_real_and_only_that(tmp_path):
    log = "for step in range(9):\n    train(1)\n    print(step, file=log)"
    checked = check_script(
        tmp_path, FSDP2, "log = open(f'log-{rank}', 'a')", log, options="--in-place --steps 2"
    )
    assert checked.code == 0, checked.output
    assert (tmp_path / "log-0").read_text() == "0\n1\n"


@slow
def test_a_script_resumes_from_the_same_checkpoint_in_every_run(tmp_path):
    assert check(tmp_path, "fsdp1 files", "--steps 2 --in-place").code == 0
    before = state_of(tmp_path / "out")
    checked = check(tmp_path, "fsdp1 files", "--steps 4")
    assert checked.code == 0 and "updates" in checked.with_verdict("pass"), checked.output
    assert state_of(tmp_path / "out") == before


@slow
def test_on_a_copy_a_path_that_is_fixed_in_the_script_is_named(tmp_path):
    checked = check_script(tmp_path, f"open('{tmp_path}/log', 'w')", forbidden=["namespaces"])
    assert checked.code == 2 and f"tried to change {tmp_path}/log" in checked.with_verdict("error")["runs"]
    assert not (tmp_path / "log").exists()
