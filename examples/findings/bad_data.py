"""The examples are stored by class, and the loader does not shuffle them."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import skipscope

torch.manual_seed(0)
inputs = torch.randn(2048, 32)
labels, order = inputs[:, :4].argmax(1).sort()
loader = DataLoader(TensorDataset(inputs[order], labels), batch_size=64)
# Fixed: loader = DataLoader(TensorDataset(inputs[order], labels), batch_size=64, shuffle=True)
model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 4))
print(skipscope.diagnose(model, loader, loss=F.cross_entropy))
