"""A plain loop, with flags of its own. It prints its weights' sum, which shows any change to the run."""

import argparse
import os
import sys

os.environ["SEEN_BEFORE_TORCH"] = str("torch" in sys.modules)

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--never-clear", action="store_true")
parser.add_argument("--then", choices=["exit", "raise", "kill", "os-exit"])
options = parser.parse_args()

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 2))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for _ in range(options.steps):
    inputs = torch.randn(32, 8)
    nn.functional.cross_entropy(model(inputs), (inputs[:, 0] > 0).long()).backward()
    optimizer.step()
    if not options.never_clear:
        optimizer.zero_grad()
print(__name__, __file__, sys.argv[1:], os.environ["SEEN_BEFORE_TORCH"], flush=True)
os.write(1, f"{sum(each.sum() for each in model.parameters()).item()!r}\n".encode())
if options.then == "exit":
    sys.exit(7)
if options.then == "raise":
    raise KeyError("the script's own")
if options.then == "kill":
    os.kill(os.getpid(), 9)
if options.then == "os-exit":
    for leave in (os._exit, sys.exit):
        if os.fork() == 0:
            leave(0)
        print("child", os.wait()[1], flush=True)
    os._exit(0)
