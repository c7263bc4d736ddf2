"""Each operator gives on the device what it gives on the CPU: values, layout and gradients."""

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
import torch.nn.functional as F
from sim_process import on_sim

from fsdp_conformance import sim

OPERATORS = {
    "add_broadcast": lambda a, b: a + b[:1],
    "mul_cpu_scalar": lambda a, b: a * torch.tensor(1.5),
    "div": lambda a, b: a / (b.abs() + 1),
    "in_place": lambda a, b: a.clone().mul_(b).add_(a),
    "in_place_on_view": lambda a, b: (c := a.clone(), c[:, ::2].add_(b[:, ::2]))[0],
    "out_resized": lambda a, b: torch.add(a.detach(), b.detach(), out=a.new_empty(0)),
    "matmul": lambda a, b: a @ b.T,
    "linear": lambda a, b: F.linear(a, b, b.sum(1)),
    "reductions": lambda a, b: (a.sum(0), a.mean(), a.norm(), *a.max(1)),
    "softmax": lambda a, b: (a.softmax(1), b.log_softmax(0)),
    "activations": lambda a, b: (F.gelu(a), F.silu(b), a.relu(), b.tanh()),
    "layer_norm": lambda a, b: F.layer_norm(a, a.shape[1:], b[0], b[-1]),
    "rms_norm": lambda a, b: F.rms_norm(a, a.shape[1:], b[0]),
    "group_norm": lambda a, b: F.group_norm(torch.stack([a, b], 2), 1),
    "batch_norm": lambda a, b: F.batch_norm(torch.cat([a, b]), None, None, training=True),
    "convolution": lambda a, b: F.conv2d(a[None, None], b[None, None], padding=1),
    "transposed_convolution": lambda a, b: F.conv_transpose1d(a[None], b[:, None]),
    "pooling": lambda a, b: F.max_pool2d(a[None], 2, ceil_mode=True),
    "embedding": lambda a, b: F.embedding(b.argmax(0), a),
    "cross_entropy": lambda a, b: F.cross_entropy(a, b.argmax(1)),
    "mask": lambda a, b: a[b > 0],
    "cpu_index": lambda a, b: a[torch.tensor([0, -1])],
    "index_put": lambda a, b: a.index_put((b.argmax(0),), b[0], accumulate=True),
    "gather_scatter": lambda a, b: a.scatter_add(1, b.argsort(1), a.gather(1, b.argsort(1))),
    "sort_topk": lambda a, b: (*a.sort(stable=True), b.topk(1).values),
    "cat_split": lambda a, b: torch.cat([a, b], 1).split(2, 1),
    "views": lambda a, b: (a.T.reshape(-1), a.unfold(1, 1, 1), a.diagonal(), b.flip(0)),
    "pad": lambda a, b: F.pad(a, (1, 2)),
    "casts": lambda a, b: (a.double(), a.bfloat16(), a.long(), a.bool()),
    "foreach": lambda a, b: torch._foreach_mul([a, b], 2.0),
    "chunk_cat": lambda a, b: torch._chunk_cat([a.detach(), b.detach()], 0, 3),
    "data_dependent": lambda a, b: ((a > 0).nonzero(), a.long().unique()),
    "zero_gradient": lambda a, b: a.sgn() * b,
    "empty": lambda a, b: (a[:0] + b[:0]).sum(0),
    "conjugate": lambda a, b: torch.complex(a.double(), b.double()).conj().resolve_conj().imag,
}


def outputs_and_gradients(operator, device, *inputs):
    leaves = [tensor.to(device, copy=True).requires_grad_() for tensor in inputs]
    result = operator(*leaves)
    outputs = [result] if isinstance(result, torch.Tensor) else list(result)
    losses = [output.double().square().sum() for output in outputs if output.requires_grad]
    gradients = torch.autograd.grad(sum(losses), leaves, allow_unused=True) if losses else []
    return outputs + [gradient for gradient in gradients if gradient is not None]


@pytest.mark.parametrize("name", OPERATORS)
@on_sim
def test_operator_matches_cpu(name):
    @hypothesis.settings(max_examples=12, derandomize=True, deadline=None, database=None)
    @hypothesis.given(
        shape=st.tuples(st.integers(1, 5), st.integers(1, 5)),
        dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
        transposed=st.booleans(),
        seed=st.integers(0, 2**16),
    )
    def check(shape, dtype, transposed, seed):
        a, b = torch.randn(2, *shape, generator=torch.Generator().manual_seed(seed)).to(dtype)
        a = a.T.contiguous().T if transposed else a
        expected = outputs_and_gradients(OPERATORS[name], "cpu", a, b)
        actual = outputs_and_gradients(OPERATORS[name], "sim", a, b)
        assert {tensor.device.type for tensor in actual} == {"sim"}
        torch.testing.assert_close([tensor.cpu() for tensor in actual], expected, rtol=0, atol=0)

    check()


@pytest.mark.parametrize("name", ["attention", "lstm", "gru", "lstm_without_bias"])
@on_sim
def test_operator_with_another_algorithm_is_close_to_cpu(name):
    def apply(x):
        torch.manual_seed(1)
        if name == "attention":
            return F.scaled_dot_product_attention(x[None], x[None] * 2, x[None] + 1, is_causal=True)
        kind = torch.nn.GRU if name == "gru" else torch.nn.LSTM
        layer = kind(4, 3, bias=name != "lstm_without_bias").to(x.device, x.dtype)
        output = layer(x)[0]
        return output, *torch.autograd.grad(output.sum(), layer.parameters(), retain_graph=True)

    x = torch.randn(5, 2, 4, dtype=torch.float64)
    actual = outputs_and_gradients(apply, "sim", x)
    torch.testing.assert_close(actual, outputs_and_gradients(apply, "cpu", x), check_device=False)


@pytest.mark.parametrize("variant", ["foreach", "fused"])
@pytest.mark.parametrize("optimizer", ["SGD", "AdamW"])
@on_sim
def test_optimizer_matches_cpu(optimizer, variant):
    def train(device):
        weight = torch.arange(6.0, device=device).requires_grad_()
        stepper = getattr(torch.optim, optimizer)([weight], lr=0.1, weight_decay=0.1, **{variant: True})
        for _ in range(3):
            weight.sin().sum().backward()
            stepper.step()
        return weight.cpu()

    assert torch.equal(train("sim"), train("cpu"))


@on_sim
def test_mixing_devices_raises():
    for other in ("cpu", "sim:1"):
        with pytest.raises(RuntimeError, match="same device"):
            torch.ones(2, device="sim") + torch.ones(2, device=other)
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.empty(1, device=f"sim:{sim.DEVICE_COUNT}")


@on_sim
def test_kernels_are_counted_with_their_shapes():
    layer = torch.nn.Conv2d(3, 4, 3, bias=False, device="sim")
    with sim.count_kernels() as kernels:
        layer(torch.ones(2, 3, 5, 5, device="sim")).sum().backward()
        torch.ones(2) @ torch.ones(2)
    assert kernels.calls_of("aten::convolution") == [
        sim.KernelCall("aten::convolution", ((2, 3, 5, 5), (4, 3, 3, 3)), ((2, 4, 3, 3),))
    ]
    assert kernels.counts["aten::convolution_backward"] == 1
    assert kernels.calls[0] == sim.KernelCall("aten::empty", (), ((2, 3, 5, 5),))
    assert kernels.counts["aten::dot"] == 0
