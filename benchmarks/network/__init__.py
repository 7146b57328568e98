"""Benchmarks on loopback and in network namespaces. docs/network-speed.md has the method."""
