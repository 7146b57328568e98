"""What a call from PyTorch costs, and the goals for it. `make bench-torch` runs this."""
