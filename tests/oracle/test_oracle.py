import copy
import math

import pytest
import torch

from fsdp_conformance import MOMENTUM_SGD, Mismatch, Precision, Workload, floats, without_randomness
from fsdp_conformance.models import MLP, ConvNet
from fsdp_conformance.observe.records import Notes
from fsdp_conformance.oracle.batch import Batch
from fsdp_conformance.oracle.comparison import Comparison
from fsdp_conformance.oracle.plain import Arithmetic, Oracle
from fsdp_conformance.oracle.workload import build
from fsdp_conformance.spec.errors import HarnessError, SetupError


def trained(workload, arithmetic, ranks=3, steps=1):
    oracle = Oracle(workload.model, ranks, arithmetic, MOMENTUM_SGD, lambda model: None)
    for step in range(steps):
        oracle.optimizer.zero_grad()
        batches = [Batch.draw(workload.inputs, 10 * step + rank) for rank in range(ranks)]
        oracle.add_mean(oracle.backward(oracle.forward(batches, workload.loss, None, False).losses, False))
        oracle.step(None)
    return oracle


@pytest.fixture
def compare():
    return Comparison(rank=1, notes=Notes(), step=2)


def test_a_mean_in_bfloat16_has_the_rounded_factor_of_nccl():
    arithmetic = Arithmetic(master=None, precision=Precision(torch.bfloat16))
    oracle = Oracle(torch.nn.Linear(1, 1, bias=False), 3, arithmetic, MOMENTUM_SGD, lambda model: None)
    oracle.add_mean([{"weight": torch.full((1, 1), 5.0, dtype=torch.bfloat16)}, {}, {}])
    assert oracle.gradients()["weight"].item() == 1.671875  # 5 / 3 would round to 1.6640625


def test_oracle_equals_one_backward_through_the_mean_loss():
    workload = build(MLP, 0)
    model = copy.deepcopy(workload.model).double()
    optimizer = MOMENTUM_SGD(list(model.named_parameters()))
    for step in range(3):
        optimizer.zero_grad()
        batches = [Batch.draw(workload.inputs, 10 * step + rank) for rank in range(3)]
        (sum(workload.loss(model(b.args[0].double()), b.phase) for b in batches) / 3).backward()
        optimizer.step()
    torch.testing.assert_close(trained(workload, Arithmetic(), steps=3).state(0), dict(model.state_dict()))


def test_each_rank_has_its_own_buffers():
    oracle = trained(build(ConvNet, 0), Arithmetic(), steps=2)
    first, second = oracle.state(0), oracle.state(1)
    assert not torch.equal(first["stages.0.1.running_mean"], second["stages.0.1.running_mean"])
    assert first["stages.0.1.num_batches_tracked"] == second["stages.0.1.num_batches_tracked"] == 2


@pytest.mark.parametrize("model", [MLP, ConvNet])
def test_gradient_norm_is_above_one(model):
    gradients = trained(build(model, 0), Arithmetic()).gradients().values()
    assert torch.nn.utils.get_total_norm(list(gradients)) > 1


@pytest.mark.parametrize(("dtype", "fault"), [(torch.float32, 1.001), (torch.bfloat16, 1.05)])
@pytest.mark.parametrize("seed", range(5))
def test_smallest_promised_gradient_error_is_caught(compare, dtype, fault, seed):
    workload = build(MLP, seed)
    workload.model.to(dtype).float()
    plain = trained(workload, Arithmetic(master=None, precision=Precision(dtype))).gradients()
    exact = trained(workload, Arithmetic()).gradients()
    compare.close("gradient", plain, plain, exact, dtype)
    with pytest.raises(Mismatch, match="differs from the oracle"):
        compare.close("gradient", {name: g * fault for name, g in plain.items()}, plain, exact, dtype)


@pytest.mark.parametrize("wrong", [1.01, math.nan, math.inf])
def test_a_difference_names_tensor_rank_step_and_element(compare, wrong):
    good = {"a": torch.ones(2, 3), "b": torch.ones(2, 3)}
    bad = copy.deepcopy(good)
    bad["b"][1, 2] = wrong
    with pytest.raises(Mismatch) as caught:
        compare.close("gradient", bad, good, good, torch.float32)
    difference = caught.value.difference
    assert (difference.tensor, difference.rank, difference.step) == ("b", 1, 2)
    assert difference.detail.startswith("at [1, 2]")


def test_a_diverged_oracle_is_the_harnesss_fault(compare):
    broken = {"a": torch.tensor([math.inf])}
    with pytest.raises(HarnessError):
        compare.close("output", broken, broken, broken, torch.float32)


@pytest.mark.parametrize(
    ("actual", "message"),
    [
        ({"w": torch.tensor([1.0]).nextafter(torch.tensor([2.0]))}, "not bit for bit"),
        ({"w": torch.ones(1).double()}, "has dtype"),
        ({"w": torch.ones(2)}, "has shape"),
        ({"v": torch.ones(1)}, "lacks 'w' and has the unexpected 'v'"),
    ],
)
def test_moved_data_must_be_identical(compare, actual, message):
    with pytest.raises(Mismatch, match=message):
        compare.identical("state", actual, {"w": torch.ones(1)})


def test_complex_weights_inputs_and_outputs_keep_their_imaginary_parts():
    def make():
        model = torch.nn.Linear(3, 2, dtype=torch.complex64)
        return Workload(
            model, lambda generator: torch.randn(4, 3, dtype=torch.complex64, generator=generator)
        )

    workload = build(make, 0)
    exact, plain = (trained(workload, Arithmetic(master=m)).state(0) for m in (torch.float64, None))
    assert exact["weight"].dtype == torch.complex128
    assert not torch.allclose(plain["weight"].imag, workload.model.weight.imag)
    torch.testing.assert_close(exact["weight"].cfloat(), plain["weight"])


def test_a_wrong_imaginary_part_is_a_mismatch(compare):
    right = {"weight": torch.tensor([1 + 2j, 3 - 1j])}
    compare.close("gradient", right, right, right, torch.float32)
    with pytest.raises(Mismatch, match="differs from the oracle"):
        compare.close("gradient", {"weight": right["weight"].conj()}, right, right, torch.float32)
    with pytest.raises(Mismatch, match=r"has dtype torch\.float32"):
        compare.close("gradient", {"weight": right["weight"].real}, right, right, torch.float32)


@pytest.mark.parametrize(
    "make",
    [lambda: torch.nn.Linear(3, 2).weight.add_(1), lambda: Workload(torch.nn.Linear(3, 2), floats(4, 5))],
)
def test_a_model_that_fails_in_plain_pytorch_is_no_fault_of_the_engine(make):
    with pytest.raises(SetupError, match="running it unsharded failed: RuntimeError"):
        without_randomness(make)()
