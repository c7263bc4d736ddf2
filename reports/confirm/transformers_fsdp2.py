"""The faults of Transformers' own FSDP2, on its own Llama and without the harness. Arguments choose some."""

from typing import Any

import torch
import torch.distributed as dist
from launcher import main, reproduction
from pieces import device, distance


def llama_twice(words: int = 16, tied: bool = False, **distributed: Any) -> tuple[Any, Any]:
    """One checkpoint, loaded plainly and sharded."""
    from transformers import LlamaConfig, LlamaForCausalLM, logging
    from transformers.distributed import DistributedConfig

    logging.disable_progress_bar()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    plain = LlamaForCausalLM(LlamaConfig(vocab_size=words, tie_word_embeddings=tied, **sizes))
    plain.save_pretrained("saved")
    dist.barrier()
    config = DistributedConfig(fsdp_size=dist.get_world_size(), **distributed)
    sharded = LlamaForCausalLM.from_pretrained("saved", distributed_config=config, use_kernels=False)
    return plain.to(device()), sharded


def after_training(plain: Any, sharded: Any) -> str:
    tokens, logits = torch.arange(plain.config.vocab_size, device=device())[None], []
    for model in (plain, sharded):
        optimizer = torch.optim.SGD(model.train().parameters(), lr=0.1)
        for _ in range(3):
            output = model(tokens, labels=tokens)
            output.loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        logits.append({"logits": output.logits.detach()})
    return distance(*logits)


@reproduction(accelerator=True)
def control() -> str:
    return after_training(*llama_twice(16, tied=True))


@reproduction(accelerator=True)
def tied_embedding_with_uneven_shards() -> str:
    return after_training(*llama_twice(15, tied=True))


@reproduction(accelerator=True)
def offload_raises() -> str:
    return after_training(*llama_twice(fsdp_cpu_offload=True))


if __name__ == "__main__":
    import transformers.models.llama.modeling_llama  # noqa: F401 - once, and not in each rank

    main()
