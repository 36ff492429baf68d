"""Pixels from 0 to 255 go into the network as they are."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import skipscope

torch.manual_seed(0)
pixels = torch.randint(256, (2048, 32)).float()
labels = pixels[:, :4].argmax(1)
loader = DataLoader(TensorDataset(pixels, labels), batch_size=64)
# Fixed: loader = DataLoader(TensorDataset((pixels - pixels.mean()) / pixels.std(), labels), batch_size=64)
model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 4))
print(skipscope.diagnose(model, loader, loss=F.cross_entropy))
