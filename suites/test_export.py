"""Weights that leave a run: into a file while it goes on, into Hugging Face's format, into another model."""

from functools import partial
from typing import Any

import torch

from fsdp_conformance import (
    ADAMW,
    Checkpoint,
    Format,
    FSDPTest,
    Precision,
    Workload,
    allow_time,
    conforms,
    grid,
    needs_devices,
    needs_extra,
    tokens,
)
from fsdp_conformance.models import MLP, Buffered

SETUPS: dict[str, dict[str, Any]] = {
    "plain": {},
    "no_reshard": {"reshard_after_forward": False},
    "bfloat16": {"precision": Precision(torch.bfloat16)},
}


def llama(tied: bool) -> Workload:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes: dict[str, Any] = {"hidden_size": 16, "intermediate_size": 23, "num_hidden_layers": 1}
    config = LlamaConfig(vocab_size=37, num_attention_heads=2, tie_word_embeddings=tied, **sizes)
    config.use_cache = False
    return Workload(LlamaForCausalLM(config), tokens(37, 2, 7))


class TestExport(FSDPTest):
    def save_while_training(self, **setup: Any) -> None:
        trial = self.start(MLP, optimizer=ADAMW, **setup)
        trial.train(1)
        saved = Checkpoint.of(trial, Format.BACKGROUND)
        trial.train(1)
        resumed = self.start(MLP, optimizer=ADAMW, variant=1, **setup)
        saved.restore(resumed)
        self.compare.identical("saved", resumed.state(), saved.state)
        resumed.train(1)

    @grid(world_size=(1, 3))
    @conforms("export.async-save")
    def test_save_while_training(self) -> None:
        self.save_while_training()

    @conforms("export.async-save")
    @needs_devices(1)
    def test_save_of_offloaded_state(self) -> None:
        """It is on the host already, where a move copies nothing."""
        self.save_while_training(offload=True)

    @grid(tied=(False, True))
    @conforms("export.safetensors")
    @needs_extra("models", "transformers")
    @allow_time(3)
    def test_from_pretrained(self, tied: bool) -> None:
        drive, plain = self.drive(partial(llama, tied)), llama(tied).model
        drive.train(1)
        folder, state = self.context.shared_folder(), drive.state()
        # As it is returned: the writer goes by which tensors share memory.
        plain.save_pretrained(folder, state_dict=dict(drive.sharded.full_state()) or state)  # type: ignore[operator]
        self.exchange(None)
        loaded = type(plain).from_pretrained(folder)  # type: ignore[attr-defined]
        self.compare.identical("loaded", loaded.state_dict(), state)

    def stream_weights(self, **setup: Any) -> None:
        """The copy takes the tensors only after a rollout, which must not have changed them."""
        trial, served = self.start(Buffered, **setup), Buffered().to(self.device)
        for _ in range(3):
            trial.accumulate()
            trial.step()
            state = trial.sharded.full_state()
            trial.evaluate()
            for name, tensor in state.items():
                served.state_dict()[name].copy_(tensor)
            if state:
                trial.check_weights({name: tensor.cpu() for name, tensor in served.state_dict().items()})

    @grid(setup=SETUPS)
    @conforms("export.streaming")
    def test_weights_for_inference(self, setup: str) -> None:
        self.stream_weights(**SETUPS[setup])

    @conforms("export.streaming")
    @needs_devices(1)
    def test_offloaded_weights_for_inference(self) -> None:
        self.stream_weights(offload=True)
