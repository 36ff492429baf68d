"""An ordinary training script, whose network of 30 layers does not learn. docs/tutorial.md repairs it."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def make_model():
    hidden = [each for _ in range(30) for each in (nn.Linear(64, 64), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(64, 10))


def make_loader():
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    inputs = (images - images.mean()) / images.std()
    return DataLoader(TensorDataset(inputs.float(), labels), batch_size=64, shuffle=True, drop_last=True)


def train(model, loader, lr=1e-3, epochs=10):
    optimizer = torch.optim.Adam(model.parameters(), lr)
    for epoch in range(1, epochs + 1):
        total = 0.0
        for inputs, labels in loader:
            loss = nn.functional.cross_entropy(model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        if epoch in (1, epochs):
            print(f"epoch {epoch}: loss {total / len(loader):.2f}")


if __name__ == "__main__":
    torch.manual_seed(0)
    train(make_model(), make_loader())
