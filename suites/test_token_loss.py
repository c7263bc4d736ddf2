"""Ranks and microbatches with unequal numbers of tokens."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fsdp_conformance import Clip, FSDPTest, Precision, conforms, grid
from fsdp_conformance.models import TiedLM

#: name -> how many of its 24 tokens have a label, for a rank and a microbatch
COUNTS: dict[str, Callable[[int, int], int]] = {
    "by_rank": lambda rank, microbatch: 3 + 9 * rank,
    "by_microbatch": lambda rank, microbatch: 20 - 8 * microbatch,
    "both": lambda rank, microbatch: 1 + (7 * rank + 11 * microbatch) % 23,
    "rank_with_none": lambda rank, microbatch: 5 * rank + microbatch if rank else 0,
    "last_microbatch_with_none": lambda rank, microbatch: 4 + 6 * rank if microbatch < 2 else 0,
}
SETUPS: dict[str, dict[str, Any]] = {
    "clipping": {"clip": Clip(0.1)},
    "bfloat16": {"precision": Precision(torch.bfloat16)},
    "hybrid": {"replicas": 2},
}


class LanguageModel(TiedLM):
    """Computes its loss as Hugging Face's models do."""

    def __init__(self) -> None:
        super().__init__(tied=False)
        self.inputs = lambda generator: {
            name: torch.randint(17, (4, 6), generator=generator) for name in ("input_ids", "labels")
        }

    def forward(self, input_ids: Tensor, labels: Tensor, **counts: Tensor) -> Any:  # type: ignore[override]
        logits = super().forward(input_ids).flatten(0, 1)
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        total = nn.functional.cross_entropy(wide, labels.flatten(), reduction="sum")
        return {"loss": total / counts.get("num_items_in_batch", labels.ne(-100).sum())}


class TestTokenLoss(FSDPTest):
    @grid(counts=COUNTS, world_size=(3,))
    @conforms("token_loss.large-batch")
    def test_update(self, counts: str) -> None:
        trial = self.start(LanguageModel)
        for microbatches in (3, 1):
            trial.step_on_tokens(microbatches, COUNTS[counts])
            trial.check_weights()

    @grid(setup=SETUPS, world_size=(4,))
    @conforms("token_loss.large-batch")
    def test_with(self, setup: str) -> None:
        trial = self.start(LanguageModel, **SETUPS[setup])
        trial.step_on_tokens(2, COUNTS["rank_with_none"])
        trial.check_weights()
