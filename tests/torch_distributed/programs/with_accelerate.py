"""A training loop with Accelerate."""

import accelerate
import evidence
import torch
from torch.utils.data import DataLoader, TensorDataset

accelerator = accelerate.Accelerator(cpu=True)
torch.manual_seed(0)
data = DataLoader(TensorDataset(torch.randn(24, 8), torch.randn(24, 3)), 3, shuffle=True)
model = torch.nn.Linear(8, 3)
model, optimizer, data = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), data)

losses = []
for inputs, targets in data:
    optimizer.zero_grad()
    loss = torch.nn.functional.mse_loss(model(inputs), targets)
    accelerator.backward(loss)
    optimizer.step()
    losses += accelerator.gather(loss.detach()).tolist()
evidence.record(losses=losses, weights=sum(each.numel() for each in model.parameters()))
accelerator.end_training()
