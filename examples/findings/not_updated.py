"""The head is replaced after the optimiser has been built."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import skipscope

torch.manual_seed(0)
inputs = torch.randn(2048, 32)
labels = inputs[:, :4].argmax(1)
loader = DataLoader(TensorDataset(inputs, labels), batch_size=64)
model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1000))
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)  # The fault shows here.
model[2] = nn.Linear(64, 4)
# Fixed: model[2] = nn.Linear(64, 4)
# Fixed: optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
print(skipscope.diagnose(model, loader, loss=F.cross_entropy, optimizer=optimizer))
