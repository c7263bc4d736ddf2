"""Fine-tunes a pretrained language model in a loop of one's own, under Accelerate.

accelerate launch --config_file fsdp2.yaml accelerate_loop.py
"""

import sys

import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling, set_seed

name = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
set_seed(0)
accelerator = Accelerator()
tokenizer = AutoTokenizer.from_pretrained(name)
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(name).train()
model.get_input_embeddings().requires_grad_(False)
sums = [tokenizer(f"{a} plus {b} is {a + b}.") for a in range(16) for b in range(16)]
loader = torch.utils.data.DataLoader(
    sums, batch_size=2, shuffle=True, collate_fn=DataCollatorForLanguageModeling(tokenizer, mlm=False)
)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-5)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for batch in loader:
    accelerator.backward(model(**batch).loss)
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
accelerator.save_state("out")
