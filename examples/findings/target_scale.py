"""The network is to predict prices in the hundreds of thousands, from outputs that start near zero."""

import torch
import torch.nn.functional as F
from torch import nn

import skipscope

torch.manual_seed(0)
inputs = torch.randn(64, 32)
prices = 300_000 + 50_000 * inputs[:, :4].mean(1, keepdim=True)
model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1))
print(skipscope.diagnose(model, inputs, labels=prices, loss=F.mse_loss))
# Fixed: standardised = (prices - prices.mean()) / prices.std()
# Fixed: print(skipscope.diagnose(model, inputs, labels=standardised, loss=F.mse_loss))
