"""Runs rank 0 of the pretraining example on one GPU, and prints its peaks of allocated and reserved bytes.

python benchmarks/estimate_one_rank.py WORLD_SIZE SCRIPT [ARGS...]
"""

import os
import runpy
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict

from fsdp_conformance.ranks.worker.simulated_groups import join_fake_group

world_size, script, *words = sys.argv[1:]
os.environ["LOCAL_RANK"] = "0"
join_fake_group(0, int(world_size), "cuda")
# The group exists already, and a checkpoint needs real peers.
dist.init_process_group = dcp.save = lambda *args, **kwargs: None
state_dict.get_state_dict = lambda *args: ({}, {})
sys.argv = [script, *words, "--train-steps", "3"]
runpy.run_path(script, run_name="__main__")
print(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())
