"""The scripts of examples/finetune, and what `--accelerate-config` makes of a file."""

import importlib.util
import shutil
from pathlib import Path

import pytest
from checking import check

EXAMPLES = Path(__file__).parents[2] / "examples" / "finetune"
CONFIG = (EXAMPLES / "fsdp2.yaml").read_text()

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("accelerate"), reason="needs Accelerate")


LOOP = """
import torch
from accelerate import Accelerator

accelerator = Accelerator()
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
torch.manual_seed(1 + accelerator.process_index)
for _ in range(3):
    accelerator.backward(model(torch.randn(4, 8, device=accelerator.device)).square().mean())
    optimizer.step()
    optimizer.zero_grad()
"""
CLUSTER = """
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: bf16
num_machines: 4
num_processes: 32
machine_rank: 0
main_process_ip: head-node
main_process_port: 29500
gpu_ids: 0,1,2,3,4,5,6,7
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: NO_WRAP
  fsdp_reshard_after_forward: true
  fsdp_cpu_ram_efficient_loading: false
parallelism_config:
  parallelism_config_dp_replicate_size: 1
  parallelism_config_dp_shard_size: 32
  parallelism_config_tp_size: 1
  parallelism_config_cp_size: 1
"""


def check_with_config(folder, text, options="--accelerate-config config.yaml"):
    (folder / "config.yaml").write_bytes(text.encode())
    (folder / "loop.py").write_text(LOOP)
    return check(folder, options=options, target="loop.py")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "scaled"),
    [
        ("--accelerate-config config.yaml", "2 ranks; dp_shard_size 32 became 2"),
        ("-- accelerate launch --config_file config.yaml", "2 nodes of 2 ranks; dp_shard_size 32 became 4"),
    ],
    ids=["option", "command"],
)
def test_a_clusters_config_is_scaled_down_however_it_was_saved(tmp_path, options, scaled):
    checked = check_with_config(tmp_path, "\ufeff" + CLUSTER.replace("\n", " \r\n"), options)
    assert checked.code == 0, checked.output
    assert checked.facts["scaled down"] == f"4 nodes of 8 ranks became {scaled}"
    assert "compute bfloat16" in checked.facts["checked"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "told"),
    [
        (
            "distributed_type: MULTI_GPU\nnum_processes: 2\ncompute_environment: LOCAL_MACHINE\n",
            "distributed_type: FSDP",
        ),
        (CONFIG + "mixed_presicion: bf16\n", "mixed_presicion"),
        ("[", 'in "config.yaml", line 1'),
    ],
    ids=["no_fsdp", "misspelt", "no_yaml"],
)
def test_a_bad_config_names_its_cause(tmp_path, text, told):
    checked = check_with_config(tmp_path, text)
    assert checked.code == 2 and told in " ".join(checked.output.split())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "options", "rule"),
    [
        ("trainer_lora.py", "", None),
        ("trainer_lora.py", "--fsdp-impl fsdp_conformance.mutants:gradient_off_by_a_thousandth", "gradients"),
        ("accelerate_loop.py", "--accelerate-config fsdp2.yaml", None),
    ],
    ids=["trainer", "trainer_over_a_fault", "accelerate"],
)
def test_fine_tuning_a_pretrained_model(tmp_path, script, options, rule):
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    checked = check(tmp_path, options=f"--steps 3 {options}", target=script)
    assert (checked.code, list(checked.with_verdict("fail"))) == ((1, [rule]) if rule else (0, [])), (
        checked.output
    )
    assert rule or {"gradients", "updates"} <= checked.with_verdict("pass").keys()
