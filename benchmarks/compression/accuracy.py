"""Training on the digits with each compressor. Run as a module, this is a rank."""

import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import nn

import commlib.torch as hvd

_EPOCHS, _BATCH, _HELD_OUT, _SEEDS = 15, 120, 357, 5
_ALLOWED_DROP, _LEAST_SHARE = 0.02, 0.95
_SETTINGS: dict[str, Callable[[], Any]] = {
    "none": lambda: hvd.Compression.none,
    "fp16": lambda: hvd.Compression.fp16,
    "bf16": lambda: hvd.Compression.bf16,
    "onebit()": hvd.Compression.onebit,
    "topk(0.01)": lambda: hvd.Compression.topk(0.01),
    "randomk(0.1)": lambda: hvd.Compression.randomk(0.1),
    "dithering(7)": lambda: hvd.Compression.dithering(7),
    "minmax()": hvd.Compression.minmax,
}


def _train(compression: Any, seed: int, images: Any, labels: Any) -> tuple[float, float]:
    """Return the accuracy on the held-out digits, and the share of bytes that was compressed."""
    torch.manual_seed(seed)  # the same weights and batches on every rank
    held_out, training = torch.randperm(len(labels)).tensor_split([_HELD_OUT])
    model = nn.Sequential(
        nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), compression)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _EPOCHS)
    for _ in range(_EPOCHS):
        for batch in training[torch.randperm(len(training))].split(_BATCH):
            rows = batch[hvd.rank() :: hvd.size()]
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
        scheduler.step()
    accuracy = (model(images[held_out]).argmax(dim=1) == labels[held_out]).float().mean().item()
    least = compression.method.min_bytes if hasattr(compression, "method") else 0
    sizes = [parameter.nbytes for parameter in model.parameters()]
    return accuracy, sum(size for size in sizes if size >= least) / sum(sizes)


def _rank() -> bool:
    hvd.init()
    torch.set_num_threads(1)
    images, labels = load_digits(return_X_y=True)
    data = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    means, passed = {}, True
    for label, make in _SETTINGS.items():
        runs = [_train(make(), seed, *data) for seed in range(_SEEDS)]
        accuracies, share = [accuracy for accuracy, _ in runs], runs[0][1]
        means[label] = statistics.mean(accuracies)
        passed &= means[label] >= means["none"] - _ALLOWED_DROP and share >= _LEAST_SHARE
        if hvd.rank() == 0:
            spread = f"{min(accuracies):.1%} to {max(accuracies):.1%}"
            compressed = "" if label == "none" else f", {share:.1%} of the bytes compressed"
            print(f"{label:14}{means[label]:.1%} ({spread}){compressed}", flush=True)
    return passed


if __name__ == "__main__":
    sys.exit(0 if _rank() else 1)
