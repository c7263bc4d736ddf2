"""Fine-tunes a pretrained language model with LoRA, under the Trainer and FSDP2.

torchrun --nproc-per-node 2 trainer_lora.py
"""

import sys

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
    set_seed,
)

name = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
set_seed(0)
arguments = TrainingArguments(
    output_dir="out",
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    learning_rate=2e-4,
    report_to=[],
    fsdp=True,
    fsdp_config={"version": 2, "transformer_layer_cls_to_wrap": ["GPT2Block"]},
)
tokenizer = AutoTokenizer.from_pretrained(name)
tokenizer.pad_token = tokenizer.eos_token
lora = LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=["c_attn"], fan_in_fan_out=True)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(name), lora)
sums = [f"{a} plus {b} is {a + b}." + " Yes." * (b % 3) for a in range(16) for b in range(16)]
trainer = Trainer(
    model,
    arguments,
    train_dataset=[tokenizer(text) for text in sums],
    data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
)
trainer.train()
trainer.save_model()
