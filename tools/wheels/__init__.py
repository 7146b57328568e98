"""Builds the manylinux wheels. It runs in the environment of environments/wheels.txt."""
