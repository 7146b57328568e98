"""Benchmarks on loopback and in network namespaces. docs/performance.md has the method."""
