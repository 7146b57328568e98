"""Seeded jobs of DistributedDataParallel, which go on with `shrink` or in the elastic API."""
