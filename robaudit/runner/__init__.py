"""From a spec to a run folder: checkpoints, shards, resuming and engines."""
