"""FlexAttention, flash-attn and Liger under the redirect, against PyTorch's attention on the CPU."""

import importlib.util
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import pytest
import torch
from sim_process import on_cuda
from torch.nn.attention import flex_attention as flex
from torch.nn.functional import scaled_dot_product_attention

CAUSAL = torch.ones(8, 8, dtype=torch.bool).tril()


def assert_same(attend, expected, inputs, **tolerances):
    """The output, and the gradient of each input."""
    results = []
    for function, device in ((attend, "cuda"), (expected, "cpu")):
        leaves = [each.detach().to(device).requires_grad_() for each in inputs]
        output = function(*leaves)
        weights = torch.linspace(-1, 1, output.numel()).view(output.shape).to(output)
        results.append([each.cpu() for each in (output, *torch.autograd.grad(output, leaves, weights))])
    torch.testing.assert_close(*results, **tolerances)


@on_cuda
@pytest.mark.parametrize("stance", ["force_eager", pytest.param("default", marks=pytest.mark.slow)])
def test_flex_attention_with_documents_grouped_heads_and_a_learned_bias(stance):
    torch.compiler.set_stance(stance)
    documents = torch.tensor([[0, 0, 0, 1, 1, 1, 1, 2], [0, 0, 0, 0, 0, 1, 1, 1]])
    ids = documents.cuda()
    mask = flex.create_block_mask(
        lambda b, h, i, j: (i >= j) & (ids[b][i] == ids[b, j]), 2, None, 8, 8, device="cuda", BLOCK_SIZE=2
    )
    visible = (CAUSAL & (documents[:, :, None] == documents[:, None, :]))[:, None]

    def attend(q, k, v, bias):
        return flex.flex_attention(q, k, v, lambda s, b, h, i, j: s + bias[h, j], mask, enable_gqa=True)

    def expected(q, k, v, bias):
        added = torch.where(visible, bias[:, None, :], -torch.inf)
        return scaled_dot_product_attention(q, k, v, added, enable_gqa=True)

    inputs = [torch.randn(2, 4, 8, 16), torch.randn(2, 2, 8, 16), torch.randn(2, 2, 8, 16), torch.randn(4, 8)]
    assert_same(torch.compile(attend, backend="eager"), expected, inputs)


@on_cuda
def test_flex_attention_skips_unlisted_blocks_and_gives_zeros_for_empty_rows():
    counts, blocks = torch.tensor([[[0, 1]]]), torch.tensor([[[[0, 1], [1, 0]]]])
    mask = flex.BlockMask.from_kv_blocks(counts.int().cuda(), blocks.int().cuda(), BLOCK_SIZE=4)
    visible = torch.block_diag(torch.zeros(4, 4), torch.ones(4, 4)).bool()
    assert_same(
        lambda *qkv: flex.flex_attention(*qkv, block_mask=mask),
        lambda *qkv: scaled_dot_product_attention(*qkv, visible),
        torch.randn(3, 1, 2, 8, 16),
    )


@on_cuda
def test_flex_attention_gives_its_statistics_and_follows_autocast():
    x = torch.randn(1, 2, 8, 16, device="cuda")
    _, extra = flex.flex_attention(x, x, x, return_aux=flex.AuxRequest(lse=True, max_scores=True))
    scores = x @ x.mT / 4
    torch.testing.assert_close(tuple(extra), (scores.logsumexp(-1), scores.amax(-1)))
    with torch.autocast("cuda", torch.bfloat16):
        assert flex.flex_attention(x, x, x).dtype == torch.bfloat16


def in_flash_layout(mask):
    def attend(*qkv):
        heads_first = [each.float().transpose(-2, -3) for each in qkv]
        return scaled_dot_product_attention(*heads_first, mask, enable_gqa=True).transpose(-2, -3).half()

    return attend


@on_cuda
def test_flash_attention_with_a_window_and_more_keys_than_queries():
    from flash_attn import flash_attn_func

    inputs = [torch.randn(2, 5, 4, 8).half(), *torch.randn(2, 2, 8, 2, 8).half()]
    expected = in_flash_layout(CAUSAL.triu(-2)[3:])
    assert_same(lambda *qkv: flash_attn_func(*qkv, causal=True, window_size=(2, 2)), expected, inputs)
    with pytest.raises(RuntimeError, match="fp16 or bf16"):
        flash_attn_func(*(each.float().cuda() for each in inputs))


@on_cuda
def test_flash_attention_keeps_packed_sequences_apart():
    from flash_attn.bert_padding import pad_input, unpad_input
    from flash_attn.flash_attn_interface import flash_attn_varlen_qkvpacked_func

    kept = torch.arange(8) < torch.tensor([[3], [8]])

    def attend(qkv):
        tokens, places, ends, longest, _ = unpad_input(qkv, kept.cuda())
        return pad_input(flash_attn_varlen_qkvpacked_func(tokens, ends, longest), places, 2, 8)

    expected = in_flash_layout((kept[:, :, None] & kept[:, None, :])[:, None])
    assert_same(attend, lambda qkv: expected(*qkv.unbind(2)), [torch.randn(2, 8, 3, 2, 8).half()])


@on_cuda
def test_pytorchs_attention_for_packed_sequences():
    from torch.nn.attention.varlen import varlen_attn

    ends = torch.tensor([0, 3, 8], dtype=torch.int32, device="cuda")
    expected = in_flash_layout(torch.block_diag(CAUSAL[:3, :3], CAUSAL[:5, :5]))
    inputs = torch.randn(3, 8, 2, 8).half()
    assert_same(lambda *qkv: varlen_attn(*qkv, ends, ends, 5, 5, window_size=(-1, 0)), expected, inputs)


@pytest.mark.skipif(any(map(PathFinder.find_spec, ("liger_kernel", "flash_attn"))), reason="one is installed")
@on_cuda
def test_a_missing_kernel_library_says_what_to_change():
    assert not importlib.util.find_spec("liger_kernel") and not importlib.util.find_spec("flash_attn")
    with pytest.raises(ModuleNotFoundError, match="use_liger_kernel=False"):
        importlib.import_module("liger_kernel.transformers")
    with pytest.raises(ModuleNotFoundError, match='attn_implementation="sdpa"'):
        importlib.import_module("flash_attn.ops.triton.layer_norm")


@on_cuda
def test_an_installed_kernel_library_imports_and_says_what_to_change_when_used():
    Path("liger_kernel.py").write_text("import triton")
    sys.path.insert(0, ".")
    from liger_kernel.transformers import AutoLigerKernelForCausalLM, LigerRMSNorm

    for use in (type("Norm", (LigerRMSNorm,), {}), AutoLigerKernelForCausalLM.from_pretrained):
        with pytest.raises(NotImplementedError, match="use_liger_kernel=False"):
            use(8)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
@on_cuda
def test_transformers_runs_with_flash_attention_and_liger_selected():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=8, use_cache=False, **sizes)
    with pytest.warns(UserWarning, match="stands in for flash_attention_2"):
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="flash_attention_2")
    tokens = torch.tensor([[1, 2, 3, 1, 2, 3]], device="cuda")
    logits = model.cuda()(tokens, position_ids=tokens - 1).logits
    torch.testing.assert_close(logits[:, :3], logits[:, 3:])  # Packed documents do not see each other.
    with pytest.warns(UserWarning, match="stand in for Liger"):
        arguments = transformers.TrainingArguments("out", use_liger_kernel=True, bf16=True, tf32=True)
    assert transformers.Trainer(model, arguments).args.device.type == "cuda"


@on_cuda
def test_a_library_is_adjusted_even_if_it_was_half_imported_at_the_redirect():
    Path("library.py").write_text(
        "from fsdp_conformance.imports.patching import when_imported\n"
        "when_imported('library', lambda module: module.defined_later.append('adjusted'))\n"
        "defined_later = []\n"
    )
    sys.path.insert(0, ".")
    assert importlib.import_module("library").defined_later == ["adjusted"]
