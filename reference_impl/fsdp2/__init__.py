"""FSDP2: `fully_shard` changes a module in place, and its parameters become DTensors."""
