"""`commlib bench train`: a training step, beside DDP on Gloo or NCCL, and Horovod."""
