"""The ranks of `commlib bench generate`."""
