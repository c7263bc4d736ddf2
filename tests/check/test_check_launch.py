"""The launch line as it is."""

import json
import os
import re
import subprocess

import pytest
from checking import FSDP2, check, check_script, write_script
from machines import needs_namespaces

from fsdp_conformance.check.launch import cluster_tools
from fsdp_conformance.check.launch.lines import Launch
from fsdp_conformance.check.launch.sizes import Room, fit
from fsdp_conformance.cli import check_options
from fsdp_conformance.spec.errors import SetupError

slow = pytest.mark.slow
TELL = "import json, sys; print(json.dumps({'argv': sys.argv, **os.environ}))"


def told_by_ranks(checked):
    ranks = sorted(checked.report["cases"][0]["ranks"], key=lambda rank: rank["rank"])
    return [json.loads(re.search(r"(?m)^{.*", rank["output"])[0]) for rank in ranks]


def test_every_option_of_torchrun_is_accepted():
    from torch.distributed.run import get_args_parser

    actions = [action for action in get_args_parser()._actions if action.dest != "help"]
    spellings = [(flag, action.nargs != 0) for action in actions for flag in action.option_strings]
    assert len(spellings) > 30
    for flag, has_value in spellings:
        line = check_options.parse([flag, *["2"] * has_value, __file__, "--steps", "3"]).line
        assert line.words[-3:] == (__file__, "--steps", "3"), flag


def test_a_clusters_line_runs_on_two_nodes_with_all_of_torchruns_variables(tmp_path):
    from torch.distributed.elastic.agent.server import local_elastic_agent

    options = "--nnodes 8 --nproc-per-node gpu --master_port 1 --rdzv_backend c10d --rdzv-id job7 --steps 1"
    checked = check_script(tmp_path, TELL, FSDP2, "train(1)", options=options)
    assert checked.code == 0, checked.output
    assert checked.facts["scaled down"] == "8 nodes of 2 ranks became 2 nodes of 2 ranks"
    told = told_by_ranks(checked)
    assert [each["GROUP_RANK"] + each["LOCAL_RANK"] + each["RANK"] for each in told] == [
        "000",
        "011",
        "102",
        "113",
    ]
    with open(local_elastic_agent.__file__) as file:
        names = set(re.findall(r'(?m)^ +"([A-Z_]+)": ', file.read()))
    assert len(names) > 10 and names <= told[0].keys() and told[0]["TORCHELASTIC_RUN_ID"] == "job7"


def sized(nodes, per_node, room=None, **mesh):
    variables = {f"PARALLELISM_CONFIG_{name.upper()}_SIZE": str(size) for name, size in mesh.items()}
    return fit(Launch(("t.py",), nodes, per_node), variables, room or Room(8))


@pytest.mark.parametrize(
    ("sizes", "account"),
    [
        (sized(1, 8), ""),
        (sized(2, 4, dp_shard=4, tp=2), ""),
        (sized(1, 16), "16 ranks became 8 ranks"),
        (sized(64, 1), "64 nodes of 1 rank became 2 nodes of 1 rank"),
        (sized(4, 8, Room(2)), "4 nodes of 8 ranks became 2 ranks"),
        (sized(1, 8, Room(8, per_node=3), dp_shard=8), "8 ranks became 3 ranks; dp_shard_size 8 became 3"),
        (
            sized(1, 8, Room(8, is_frugal=True), dp_shard=4, tp=2),
            "8 ranks became 4 ranks; dp_shard_size 4 became 2",
        ),
        (
            sized(16, 8, dp_replicate=16, dp_shard=4, tp=2),
            "16 nodes of 8 ranks became 2 nodes of 4 ranks; "
            "dp_replicate_size 16 became 2; dp_shard_size 4 became 2",
        ),
    ],
)
def test_sizes_are_scaled_down_only_as_far_as_needed(sizes, account):
    assert sizes.account == account


def test_a_mesh_that_cannot_fit_says_how_many_ranks_it_needs():
    with pytest.raises(SetupError, match="Give --nproc-per-node 4"):
        sized(1, 8, Room(8, per_node=2), dp_shard=4, tp=2)


JOB = """#!/bin/bash
#SBATCH --nodes=4
#SBATCH --gpus-per-node=1
set -eu
export PYTHONPATH=$PWD/library STAGE=tune NCCL_SOCKET_IFNAME=ib0 GLOO_SOCKET_IFNAME=ib0
rm -rf out; mkdir out library; echo 'RATE = 0.5' > library/generated.py
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun --cpus-per-task 4 torchrun --nnodes "$SLURM_NNODES" --nproc_per_node "$SLURM_GPUS_ON_NODE" \\
    --rdzv_backend c10d --rdzv_endpoint "$head:29500" small.py --gpus "$(nvidia-smi -L | wc -l)"
"""


@pytest.mark.parametrize(
    "forbidden",
    [
        pytest.param((), marks=needs_namespaces, id="overlay"),
        pytest.param(["namespaces"], marks=slow, id="copy"),
    ],
)
def test_a_job_script_prepares_its_ranks_and_changes_nothing(tmp_path, forbidden):
    (tmp_path / "job.sh").write_text(JOB)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/model").touch()
    write_script(tmp_path, "import generated", TELL, FSDP2, "train(2)")
    checked = check(tmp_path, target="-- job.sh", forbidden=forbidden)
    assert checked.code == 0 and "gradients" in checked.with_verdict("pass"), checked.output
    assert checked.facts["checked"].split("; ")[3] == "4 ranks, mesh 4"
    assert [(each["STAGE"], each["argv"][1:]) for each in told_by_ranks(checked)] == [
        ("tune", ["--gpus", "2"])
    ] * 4
    assert "removed out/model" in checked.facts["files"]
    assert (tmp_path / "out/model").exists() and not (tmp_path / "library").exists()


@slow
@pytest.mark.parametrize(
    ("line", "ranks"),
    [
        ("-- torchrun --nproc-per-node gpu --standalone -m training", 2),
        ("--nproc-per-node 2 -- torchrun --nnodes 2 --nproc-per-node 8 training.py", 2),
        ("-- python -m torch.distributed.launch --nproc_per_node 3 training.py", 3),
        ("-- python training.py spawn", 2),
        ("--no-python bash -c 'python training.py'", 2),
        ("--run-path training.py", 2),
    ],
)
def test_each_way_of_starting_ranks_is_followed(tmp_path, line, ranks):
    checked = check(tmp_path, options="--steps 1", target=line)
    assert checked.code == 0 and "gradients" in checked.with_verdict("pass"), checked.output
    assert f"{ranks} ranks" in checked.facts["checked"]


@pytest.mark.parametrize(
    ("command", "told"),
    [
        ("bash -c 'echo no data; exit 3'", "status 3 before it started any ranks"),
        ("sleep 60", "started no ranks in 1 s"),
    ],
)
def test_a_command_that_starts_no_ranks_is_not_checked(tmp_path, command, told):
    checked = check(tmp_path, options="--timeout 1 --", target=command)
    assert checked.code == 2 and told in checked.with_verdict("error")["runs"]


def test_an_endless_script_with_a_bare_except_is_stopped_in_time(tmp_path):
    loop = "while True:\n    try: train(1)\n    except: pass"
    checked = check_script(tmp_path, FSDP2, loop, options="--seconds 1")
    assert checked.code == 0, checked.output
    assert "after about 1 s" in checked.facts["cut short"]


def test_an_endless_script_without_an_optimizer_is_not_checked(tmp_path):
    checked = check_script(tmp_path, FSDP2, "while True: loss().backward()", options="--timeout 4")
    assert checked.code == 2 and "without a step" in checked.with_verdict("error")["runs"]


@slow
def test_an_endless_evaluation_is_cut_short(tmp_path):
    parts = FSDP2, "train(2)", "with torch.no_grad():\n    while True: loss()"
    checked = check_script(tmp_path, *parts, options="--steps 2 --seconds 2")
    assert checked.code == 0 and "cut short" in checked.facts, checked.output


@pytest.mark.parametrize(
    "line", ["srun -p test --job-name time -N 2 bash job.sh", "sbatch --output train.log -N 2 job.sh"]
)
def test_the_value_of_a_slurm_option_is_not_taken_for_the_command(tmp_path, line):
    (tmp_path / "job.sh").write_text("echo job on $SLURM_NNODES nodes")
    (tmp_path / "train.log").write_text("echo an earlier log")
    variables = os.environ | cluster_tools.provide(tmp_path, [], "cpu")
    printed = subprocess.check_output(line.split(), cwd=tmp_path, env=variables, text=True)
    assert printed == "job on 2 nodes\n"
