"""The time from a kill to the next finished step, beside torchrun: `make bench-recovery`."""
