"""What `check` learns from the files that a run leaves on disk."""

import json

import pytest
import torch
from checking import FSDP2, QUICK, check_script, only_finding

from fsdp_conformance.check.life.files import read_back
from fsdp_conformance.sandbox.view import FileChange

slow = pytest.mark.slow


def read(folder):
    return {
        each.path.rpartition("/")[2]: each for each in read_back(FileChange(p, p) for p in folder.iterdir())
    }


class Own:
    pass


def test_only_a_broken_file_of_weights_has_a_flaw(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    weights = {"head.weight": torch.arange(600.0).view(20, 30)}
    for name in ("good", "cut"):
        torch.save({"model": weights}, tmp_path / f"{name}.pt")
        safetensors.save_file(weights, tmp_path / f"{name}.safetensors")
    for path in tmp_path.glob("cut.*"):
        path.write_bytes(path.read_bytes()[:900])
    torch.save(Own(), tmp_path / "arguments.bin")
    (tmp_path / "tokens.bin").write_bytes(bytes(64))
    for name, key, file in (("a", "head.weight", "good"), ("b", "head.bias", "good"), ("c", "x", "gone")):
        index = {"weight_map": {key: f"{file}.safetensors"}}
        (tmp_path / f"{name}.safetensors.index.json").write_text(json.dumps(index))
    files = read(tmp_path)
    flaws = {name: each.flaw for name, each in files.items() if each.flaw}
    assert flaws.keys() == {
        "cut.pt",
        "cut.safetensors",
        "b.safetensors.index.json",
        "c.safetensors.index.json",
    }
    assert "head.bias" in flaws["b.safetensors.index.json"] and "gone" in flaws["c.safetensors.index.json"]
    ((saved,), (same,)) = files["good.pt"].tensors, files["good.safetensors"].tensors
    assert (saved.container, saved.key, saved.shape) == ("model", "head.weight", (20, 30))
    assert (saved.samples == same.samples).all()


CONVERTS = """
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
    train(3)
    dcp.save(model.state_dict(), checkpoint_id="last")
    if rank == 0:
        dcp_to_torch_save("last", "model.pt")
        if {spoils}:
            torch.serialization.set_default_mmap_options(__import__("mmap").MAP_SHARED)
            torch.load("model.pt", mmap=True)["0.weight"][6:] = 0
"""


@slow
def test_a_file_is_judged_as_it_lies_on_disk(tmp_path):
    checked = check_script(tmp_path, FSDP2, CONVERTS.format(spoils=False), options=QUICK)
    assert checked.code == 0 and "exports" in checked.with_verdict("pass"), checked.output
    checked = check_script(tmp_path, FSDP2, CONVERTS.format(spoils=True), options=QUICK)
    assert "model.pt holds the trained values in only a part of 0.weight" in only_finding(checked)[1]


KEEPS = """
    import glob, shutil
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    def by_number(path): return int(path.partition("_")[2])
    def state(): return dict(zip(PARTS, get_state_dict(model, optimizer)))
    PARTS, done = ("model_state_dict", "optim_state_dict"), 0
    if found := sorted(glob.glob("step_*"), key={resumes_by}):
        dcp.load(loaded := state(), checkpoint_id=found[-1])
        set_state_dict(model, optimizer, **loaded)
        done = by_number(found[-1])
    for step in range(done + 1, 15):
        data.manual_seed(100 * step + rank)
        train(1)
        if step % 4 == 0:
            dcp.save(state(), checkpoint_id="new")
            if rank == 0:
                os.rename("new", f"step_{{step}}")
                for old in sorted(glob.glob("step_*"), key={removes_by})[:-2]:
                    shutil.rmtree(old)
            dist.barrier()
"""


@slow
@pytest.mark.parametrize(
    ("resumes_by", "removes_by", "told"),
    [
        ("by_number", "by_number", ""),
        ("str", "by_number", "up to 12, whose complete checkpoint it has passed over"),
        ("by_number", "str", "The save of step 12 is removed"),
    ],
)
def test_checkpoints_sorted_as_text(tmp_path, resumes_by, removes_by, told):
    script = KEEPS.format(resumes_by=resumes_by, removes_by=removes_by)
    checked = check_script(tmp_path, FSDP2, script, options=QUICK)
    assert told in only_finding(checked)[1] if told else checked.code == 0, checked.output
