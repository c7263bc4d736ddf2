"""From a run to a script that exits 1 while the fault is there, and 0 once it is fixed."""

import pytest
from inner_runs import InnerRun

ADAPTER = """
import torch.distributed as dist
from fsdp_conformance import Adapter, Sharded


def reduce_gradients(model):
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
        {division}


class Replicated(Sharded):
    def backward(self, loss):
        loss.backward()
        reduce_gradients(self.module)

    def full_state(self):
        return self.module.state_dict()

    def full_grads(self):
        return {{name: parameter.grad for name, parameter in self.module.named_parameters()}}


class Own(Adapter):
    features = {{"full-grads"}}

    def shard(self, model, plan, make_optimizer):
        return Replicated(model, make_optimizer(model), plan)
"""
COMMAND = ("-m", "fsdp_conformance")


def run(folder, adapter, *selection):
    options = ("--fsdp-impl", adapter, "--fsdp-report", "out", "--fsdp-jobs", "1")
    return InnerRun(folder, *COMMAND, "run", *options, *selection).finish()


def reproduce(folder, case):
    return InnerRun(folder, *COMMAND, "reproduce", "out", case, "--output", "fault.py").finish()


def reproduce_on_fsdp2(folder, choices):
    run(folder, "torch-fsdp2", "--fsdp-with", choices, "-k", "as_given")
    return reproduce(folder, choices)


@pytest.mark.slow
def test_a_fault_in_someones_own_adapter_file(tmp_path):
    (tmp_path / "own.py").write_text(ADAPTER.format(division=""))
    case = "suites/test_parity.py::TestParity::test_training_mlp_nested_w3"
    (result,) = run(tmp_path, "own.py", "--fsdp-device", "cpu", case).cases.values()
    assert result["difference"]["look"] == "too large by a factor of the world size"
    assert result["difference"]["writers"][0].endswith("own.py:8 in reduce_gradients")
    made = reproduce(tmp_path, "test_training_mlp_nested_w3")
    assert made.status == 0 and "2 ranks on cpu" in made.output, made.output
    assert "MLP(depth=1)" in (tmp_path / "fault.py").read_text()
    (tmp_path / "own.py").write_text(ADAPTER.format(division="parameter.grad /= dist.get_world_size()"))
    fixed = InnerRun(tmp_path, "fault.py").finish()
    assert fixed.status == 0, fixed.output


@pytest.mark.slow
def test_a_generated_program_needs_nothing_but_torch(tmp_path):
    made = reproduce_on_fsdp2(tmp_path, "evaluate=before_step reshard=never")
    assert made.status == 0 and "in the place of PyTorch's FSDP, it exits 0" in made.output, made.output
    source = (tmp_path / "fault.py").read_text()
    assert "fsdp_conformance" not in source and "recompute" not in source
    assert InnerRun(tmp_path, "fault.py").finish().status == 1


@pytest.mark.slow
def test_it_says_when_only_the_harness_can_make_the_check(tmp_path):
    (tmp_path / "own.py").write_text(ADAPTER.format(division=""))
    case = "suites/test_sharding.py::TestSharding::test_parameters_after_reading_and_evaluating_w4"
    run(tmp_path, "own.py", "--fsdp-device", "cpu", case)
    made = reproduce(tmp_path, case)
    assert made.status == 2 and "only the harness can make its check" in made.output, made.output
    assert not (tmp_path / "fault.py").exists()


@pytest.mark.slow
def test_what_a_load_has_lost_with_a_state_that_only_the_first_rank_gets(tmp_path):
    made = reproduce_on_fsdp2(tmp_path, "checkpoint=dcp_broadcast schedule=decay")
    assert made.status == 0 and "initial_lr in group 0 is wrong" in made.output, made.output
