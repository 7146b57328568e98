"""The program that checks and times a training step on one host."""
