"""Real architectures, built from their configurations with no download, and the user's own model."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_conformance import (
    PLAIN_SGD,
    Checkpoint,
    Format,
    FSDPTest,
    Model,
    ModelFactory,
    NotRun,
    Trial,
    Workload,
    allow_time,
    conforms,
    grid,
    needs_extra,
    without_randomness,
)
from fsdp_conformance.models import Transformer

VOCABULARY = 37


def text(generator: torch.Generator) -> dict[str, Tensor]:
    mask = torch.ones(2, 7, dtype=torch.int64)
    mask[1, 5:] = 0
    return {"input_ids": torch.randint(VOCABULARY, (2, 7), generator=generator), "attention_mask": mask}


def decoder_sizes() -> dict[str, Any]:
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    return heads | {
        "vocab_size": VOCABULARY,
        "hidden_size": 16,
        "intermediate_size": 23,
        "num_hidden_layers": 2,
    }


def llama() -> Workload:
    from transformers import LlamaConfig, LlamaForCausalLM

    return Workload(LlamaForCausalLM(LlamaConfig(**decoder_sizes(), initializer_range=0.3)), text)


def mixtral() -> Workload:
    from transformers import MixtralConfig, MixtralForCausalLM

    # The grouped kernel for experts has no float64, which the oracle needs.
    experts: dict[str, Any] = {"num_local_experts": 3, "experts_implementation": "eager"}
    config = MixtralConfig(**decoder_sizes(), **experts, initializer_range=0.3)
    return Workload(MixtralForCausalLM(config), text)


def gpt2() -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes: dict[str, Any] = {"n_positions": 9, "n_embd": 16, "n_layer": 2, "n_head": 2}
    config = GPT2Config(vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, initializer_range=0.3, **sizes)
    return Workload(GPT2LMHeadModel(config), text)


def t5() -> Workload:
    from transformers import T5Config, T5ForConditionalGeneration

    def text_pair(generator: torch.Generator) -> dict[str, Tensor]:
        return text(generator) | {"decoder_input_ids": torch.randint(VOCABULARY, (2, 5), generator=generator)}

    sizes: dict[str, Any] = {"d_model": 16, "d_kv": 5, "d_ff": 23, "num_layers": 2, "num_heads": 2}
    config = T5Config(vocab_size=VOCABULARY, feed_forward_proj="gated-gelu", **sizes)
    units = [f"{stack}.block.{index}" for stack in ("encoder", "decoder") for index in range(2)]
    return Workload(T5ForConditionalGeneration(config), text_pair, units)


@dataclass
class Prediction:
    logits: Tensor
    features: Tensor


class Everyday(Model):
    """Stands in for the user's model, with the habits that the other cases' models avoid."""

    def __init__(self, width: int = 192) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.1))
            for _ in range(6)
        )
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.embedding.weight = self.head.weight
        self.inputs = text

    def forward(self, *, input_ids: Tensor, attention_mask: Tensor) -> Prediction:
        x = (self.embedding(input_ids) * attention_mask.unsqueeze(-1)).flatten(0, 1)
        for block in self.blocks:
            x = x + block(x)
        return Prediction(self.head(x), x)


def parameters(trial: Trial, state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: state[name] for name in trial.parameter_bytes}


def train_stepwise(trial: Trial, steps: int) -> None:
    """Starts each step from the implementation's own weights, so that rounding cannot flip a ReLU."""
    for _ in range(steps):
        trial.train(1)
        trial.restart_from(parameters(trial, trial.state()))


class TestModels(FSDPTest):
    @grid(model=(llama, gpt2, t5, mixtral))
    @conforms("models.architectures")
    @needs_extra("models", "transformers")
    @allow_time(3)
    def test_training(self, model: ModelFactory) -> None:
        trial = self.start(without_randomness(model))
        trial.train(3)
        trial.evaluate()

    @grid(model=(llama, gpt2, t5, mixtral))
    @conforms("models.architectures")
    @needs_extra("models", "transformers")
    @allow_time(3)
    def test_resume(self, model: ModelFactory) -> None:
        first, second = (self.start(without_randomness(model), variant=variant) for variant in range(2))
        first.train(1)
        Checkpoint.of(first, Format.SHARDED).restore(second)
        second.train(2)

    @conforms("models.compiled")
    @allow_time(3)
    def test_compiled(self) -> None:
        self.addCleanup(torch.compiler.reset)
        self.start(lambda: Transformer(depth=2), units=("layers.0", "layers.1"), compile=True).train(3)


@allow_time(3)
class TestYourModel(FSDPTest):
    """What `--fsdp-model` runs. Plain SGD, as a parameter may go unused, with no gradient or a zero one."""

    @property
    def model(self) -> Callable[[], Workload]:
        return without_randomness(self.user_model or Everyday)

    @grid(world_size=(2, 3))
    @conforms("models.yours")
    def test_training(self) -> None:
        trial = self.start(self.model, optimizer=PLAIN_SGD)
        self.compare.identical("initial state", trial.state(), trial.origin)
        train_stepwise(trial, 3)
        trial.evaluate()

    @grid(world_size=(4,))
    @conforms("models.yours")
    def test_memory(self) -> None:
        """An engine may keep a master copy and a gradient buffer beside each shard."""
        model = self.model().model
        whole = sum(p.nbytes for p in model.parameters())
        shards = sum(p.nbytes // len(p) * math.ceil(len(p) / 4) for p in model.parameters() if p.dim())
        buffers, tensors = sum(b.nbytes for b in model.buffers()), len(model.state_dict())
        del model
        meter = self.memory_meter()
        bound = 3 * (shards + meter.rounding(tensors)) + whole / 16
        if bound >= whole:
            raise NotRun(f"{whole:,} bytes of parameters are too few to tell shards from padding")
        drive = self.drive(self.model, optimizer=PLAIN_SGD)
        drive.train(2)
        meter.check("parameters between steps", meter.held() - buffers, bound)

    @grid(format=(Format.FULL, Format.SHARDED))
    @conforms("models.yours")
    def test_checkpoint(self, format: Format) -> None:
        first, second = (self.start(self.model, optimizer=PLAIN_SGD, variant=variant) for variant in range(2))
        train_stepwise(first, 1)
        checkpoint = Checkpoint.of(first, format)
        checkpoint.restore(second)
        restored = second.state()
        self.compare.identical("restored", parameters(second, restored), parameters(first, checkpoint.state))
        second.restart_from(restored)  # where the ranks' buffers differ, any rank's may have been saved
        train_stepwise(second, 1)
