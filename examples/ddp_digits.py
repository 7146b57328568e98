"""DistributedDataParallel over commlib: a small network learns scikit-learn's digits.

    commlib run -n 2 python examples/ddp_digits.py
    torchrun --nproc-per-node 2 examples/ddp_digits.py

Each rank takes a share of every batch. Any number of ranks trains the same model, up to rounding.
"""

import os

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn

EPOCHS = 15
BATCH = 120
HELD_OUT = 357


def train(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images, labels = (images / 16).float().to(device), labels.to(device)
    # One seed everywhere: the ranks must cut the data and the batches in the same places.
    torch.manual_seed(0)
    held_out, training = torch.randperm(len(labels)).tensor_split([HELD_OUT])

    network = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)).to(device)
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    for epoch in range(1, EPOCHS + 1):
        total = torch.zeros((), device=device)
        for batch in training[torch.randperm(len(training))].split(BATCH):
            rows = batch[rank::size]
            loss = nn.functional.cross_entropy(model(images[rows]), labels[rows], reduction="sum")
            optimizer.zero_grad()
            (loss * size / len(batch)).backward()  # DDP divides by the number of ranks.
            optimizer.step()
            total += loss.detach()
        dist.all_reduce(total)
        if rank == 0 and epoch % 3 == 0:
            print(f"epoch {epoch:2}  loss {total / len(training):.4f}")

    rows = held_out[rank::size]
    correct = (network(images[rows]).argmax(1) == labels[rows]).sum()
    dist.all_reduce(correct)
    if rank == 0:
        print(f"accuracy {correct / HELD_OUT:.1%} on {HELD_OUT} held-out digits")


if __name__ == "__main__":
    use_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if use_gpus:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    dist.init_process_group("commlib")
    train("cuda" if use_gpus else "cpu")
    dist.destroy_process_group()
