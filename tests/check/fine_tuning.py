"""Fine-tunes a tiny Llama, in a loop under FSDP1 or with the `Trainer`. Each further word is a mistake."""

import glob
import os
import sys

import torch
import torch.distributed as dist
import transformers
from torch.distributed.checkpoint import state_dict as sd
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

WORDS = set(sys.argv[1:])
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
STEPS, SAVE_EVERY, BATCH = 8, 3, 2
FULL = sd.StateDictOptions(full_state_dict=True)


def samples(count):
    generator = torch.Generator().manual_seed(count)
    texts = torch.randint(64, (count, 16), generator=generator)
    is_prompt = torch.arange(16) < torch.randint(1, 14, (count, 1), generator=generator)
    return [{"input_ids": a, "labels": a.masked_fill(b, -100)} for a, b in zip(texts, is_prompt, strict=True)]


def on_device(rows):
    return {key: value.cuda() for key, value in torch.utils.data.default_collate(rows).items()}


def build():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    options = {"attention_dropout": 0.1, "tie_word_embeddings": True, "attn_implementation": "eager"}
    config = transformers.LlamaConfig(vocab_size=64, use_cache=False, **sizes, **options)
    pretrained = transformers.LlamaForCausalLM(config)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    model.to_empty(device="cuda").load_state_dict(pretrained.state_dict())
    if "untied" not in WORDS:
        model.lm_head.weight = model.model.embed_tokens.weight
    if "no-rotary" not in WORDS:
        for ours, theirs in zip(model.buffers(), pretrained.buffers(), strict=True):
            ours.copy_(theirs)
    return model.bfloat16() if "bfloat16" in WORDS else model


@torch.no_grad()
def evaluate(model):
    rows = samples(5 if "uneven-evaluation" in WORDS else 2 * RANKS)[RANK::RANKS]
    model.eval()
    dist.all_reduce(sum(model(**on_device([row])).loss for row in rows))
    model.train()


def in_a_loop():
    dist.init_process_group("nccl")
    model = build()
    model = FSDP(
        model, auto_wrap_policy=ModuleWrapPolicy({type(model.model.layers[0])}), use_orig_params=True
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    torch.manual_seed(1 + RANK)
    done = 0
    if os.path.exists("last.pt"):
        state = torch.load("last.pt")
        sd.set_model_state_dict(model, state["model"], options=FULL)
        if "no-moments" not in WORDS:
            sd.set_optimizer_state_dict(model, optimizer, state["optimizer"], options=FULL)
        torch.cuda.set_rng_state(state["generators"][0 if "one-generator" in WORDS else RANK])
        done = state["step"]
    own = samples(STEPS * BATCH * RANKS)[RANK::RANKS]
    for step in range(done + 1, STEPS + 1):
        batch = on_device(own[(step - 1) * BATCH : step * BATCH])
        tokens = (batch["labels"][:, 1:] >= 0).sum().float()
        if "own-tokens" not in WORDS:
            dist.all_reduce(tokens, dist.ReduceOp.AVG)
        model(**batch, num_items_in_batch=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % SAVE_EVERY == 0:
            evaluate(model)
            state = {"step": step, "generators": [None] * RANKS}
            dist.all_gather_object(state["generators"], torch.cuda.get_rng_state())
            state["model"], state["optimizer"] = sd.get_state_dict(model, optimizer, options=FULL)
            if RANK == 0:
                torch.save(state, "last.pt")


class AtSaves(transformers.TrainerCallback):
    def on_train_begin(self, *_, **__):
        torch.cuda.manual_seed(1 + RANK)

    def on_save(self, *_, model, **__):
        evaluate(model)


class Trainer(transformers.Trainer):
    def _load_optimizer_and_scheduler(self, checkpoint):
        super()._load_optimizer_and_scheduler(checkpoint)
        if "no-moments" in WORDS:
            self.optimizer.state.clear()

    def _load_rng_state(self, checkpoint):
        super()._load_rng_state(checkpoint)
        if "one-generator" in WORDS:
            torch.cuda.set_rng_state(
                torch.load(f"{checkpoint}/rng_state_0.pth", weights_only=False)["cuda"][0]
            )


def with_the_trainer():
    arguments = transformers.TrainingArguments(
        "out",
        per_device_train_batch_size=BATCH,
        max_steps=STEPS,
        learning_rate=1e-3,
        save_steps=SAVE_EVERY,
        report_to=[],
        average_tokens_across_devices="own-tokens" not in WORDS,
        fsdp=True,
        fsdp_config={"version": 2, "state_dict_type": "FULL_STATE_DICT"},
    )
    trainer = Trainer(build(), arguments, train_dataset=samples(STEPS * BATCH * RANKS), callbacks=[AtSaves()])
    trainer.train(resume_from_checkpoint=max(glob.glob("out/checkpoint-*"), default=None))


if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    with_the_trainer() if "trainer" in WORDS else in_a_loop()
