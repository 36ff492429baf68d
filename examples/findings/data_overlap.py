"""The two sets come from separate random splits."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import skipscope

torch.manual_seed(0)
inputs = torch.randn(400, 16)
data = TensorDataset(inputs, inputs[:, :4].argmax(1))
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
train, valid = random_split(data, [0.8, 0.2])[0], random_split(data, [0.8, 0.2])[1]
# Fixed: train, valid = random_split(data, [0.8, 0.2])
with skipscope.watch() as run:
    for _ in range(4):
        for inputs, labels in DataLoader(train, 32, shuffle=True):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
    with torch.no_grad():
        for inputs, labels in DataLoader(valid, 80):  # The fault shows here.
            loss = F.cross_entropy(model(inputs), labels)
print(run.report)
