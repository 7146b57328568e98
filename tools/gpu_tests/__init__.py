"""What `scripts/test-gpu` runs: a build from the checkout alone, and the GPU tests in stages."""
