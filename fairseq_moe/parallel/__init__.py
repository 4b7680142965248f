"""Expert parallelism: each rank of a group holds a shard, which is some of the experts."""
