"""PyTorch Lightning over commlib: a small network learns scikit-learn's digits.

    commlib run -n 2 python examples/lightning_digits.py
    torchrun --nproc-per-node 2 examples/lightning_digits.py
    python examples/lightning_digits.py  # Lightning starts the second rank itself

Only `process_group_backend` is particular to commlib.
"""

import os

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

RANKS = int(os.environ.get("LOCAL_WORLD_SIZE", 2))
EPOCHS = 15
BATCH = 120
HELD_OUT = 360


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def training_step(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self.network(images), labels)

    def validation_step(self, batch):
        images, labels = batch
        right = self.network(images).argmax(1) == labels
        self.log("accuracy", right.float().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def main():
    lightning.seed_everything(0, verbose=False)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    digits = TensorDataset((images / 16).float(), labels)
    training, held_out = random_split(digits, [len(digits) - HELD_OUT, HELD_OUT])

    trainer = lightning.Trainer(
        strategy=DDPStrategy(process_group_backend="commlib"),
        accelerator="cuda" if torch.cuda.device_count() >= RANKS else "cpu",
        devices=RANKS,
        max_epochs=EPOCHS,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(
        Classifier(),
        DataLoader(training, BATCH // RANKS, shuffle=True),
        DataLoader(held_out, HELD_OUT),
    )
    accuracy = trainer.callback_metrics["accuracy"]
    trainer.print(
        f"accuracy {accuracy:.1%} on {HELD_OUT} held-out digits, "
        f"with {trainer.world_size} ranks over {torch.distributed.get_backend()}"
    )


if __name__ == "__main__":
    main()
