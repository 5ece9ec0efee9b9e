"""Each shard's tokens, converted once by worker processes and then memory-mapped."""
