"""The model is called past its wrapper."""

import tempfile

import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing import start_processes

import skipscope


def train(rank, folder):
    torch.set_num_threads(1)  # a forked process has none of its parent's threads
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(rank)
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))
    wrapper = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(wrapper.parameters(), lr=0.01)
    for inputs in torch.randn(40, 32, 16):
        optimizer.zero_grad()
        logits = model(inputs)
        # Fixed: logits = wrapper(inputs)
        F.cross_entropy(logits, inputs[:, :4].argmax(1)).backward()
        optimizer.step()
    torch.distributed.barrier()


with skipscope.watch() as run, tempfile.TemporaryDirectory() as folder:
    start_processes(train, (folder,), nprocs=2, start_method="fork")
print(run.report)
