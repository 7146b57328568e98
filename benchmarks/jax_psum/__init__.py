"""A `psum` under `shard_map`, on commlib and on Gloo."""
