"""FSDP1: `FullyShardedDataParallel` wraps a module, whose parameters become plain shards."""
