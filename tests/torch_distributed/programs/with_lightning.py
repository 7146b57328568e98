"""Lightning on two ranks. With no launcher, it starts the second one itself."""

import evidence
import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

losses = []


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = torch.nn.Linear(8, 3)

    def training_step(self, batch):
        loss = torch.nn.functional.mse_loss(self.network(batch[0]), batch[1])
        losses.extend(self.all_gather(loss.detach()).tolist())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


lightning.seed_everything(0)
data = DataLoader(TensorDataset(torch.randn(24, 8), torch.randn(24, 3)), 3)
trainer = lightning.Trainer(
    strategy=globals().get("strategy", "ddp"),  # The manual's example may come before this file.
    accelerator="cpu",
    devices=2,
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
model = Regression()
trainer.fit(model, data)
evidence.record(losses=losses, weights=sum(each.numel() for each in model.parameters()))
trainer.strategy.barrier()
