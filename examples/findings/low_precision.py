"""The weights themselves are in float16, where Adam's `eps` is zero."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import skipscope

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 4)).half()  # The fault shows here.
inputs = torch.randn(2048, 32)
labels = inputs[:, :4].argmax(1)
loader = DataLoader(TensorDataset(inputs.half(), labels), batch_size=64)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
# Fixed: optimizer = torch.optim.Adam(model.parameters(), lr=3e-3, eps=1e-4)
print(skipscope.diagnose(model, loader, loss=F.cross_entropy, optimizer=optimizer))
