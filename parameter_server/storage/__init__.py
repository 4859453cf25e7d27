"""Checkpoints: `store` is their form on disk, `transfer` their way to and from the shards."""
