"""Under torchrun, each process analyses its replica in its own way, and then they train together."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import skipscope
from tests.devices.networks import INPUTS, LABELS, mlp

DATA = TensorDataset(INPUTS, LABELS)


def trained_weights(build, analyse):
    model = build()
    optimizer, own = torch.optim.Adam(model.parameters(), 1e-2), slice(dist.get_rank(), None, 2)
    for step in range(6):
        if step in (0, 3):
            analyse(model, optimizer)
        optimizer.zero_grad()
        F.cross_entropy(model(INPUTS[own]), LABELS[own]).backward()
        optimizer.step()
    return model.state_dict()


def check_reducers():
    def analyse(model, optimizer):
        if dist.get_rank():
            skipscope.diagnose(model, DataLoader(DATA, 8), optimizer=optimizer, predict=False)
        else:
            skipscope.find_lr(model, DataLoader(DATA, 8), optimizer=optimizer)

    for build in (
        lambda: DistributedDataParallel(mlp(2), static_graph=True),
        lambda: DistributedDataParallel(mlp(2), find_unused_parameters=True, gradient_as_bucket_view=True),
        lambda: nn.Sequential(DistributedDataParallel(mlp(2).append(nn.BatchNorm1d(4))), nn.Identity()),
    ):
        expected = trained_weights(build, lambda *_: None)
        torch.testing.assert_close(trained_weights(build, analyse), expected, rtol=0, atol=0)


def check_one_process_alone():
    """The other is at the barrier, so any collective would hang."""
    loader = Accelerator(cpu=True).prepare(DataLoader(DATA, 8, shuffle=True))
    model = mlp(2).insert(1, nn.BatchNorm1d(16))
    sharded = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=1e-2)

    def gathered(scores, labels):
        dist.all_gather([torch.empty_like(labels) for _ in range(2)], labels)
        return F.cross_entropy(scores, labels)

    if dist.get_rank():
        expected = skipscope.diagnose(model, loader, predict=False)
        for options in ({"loss": gathered}, {"optimizer": sharded}):
            with pytest.raises(skipscope.ModelError, match="exchanges tensors with other processes"):
                skipscope.diagnose(model, loader, **options)
        for call in (skipscope.measure, skipscope.repair):
            with pytest.raises(skipscope.ModelError, match="exchanges tensors with other processes"):
                call(model, loader, loss=gathered)
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        assert skipscope.diagnose(model, loader, predict=False).measured.layers == expected.measured.layers
    dist.barrier()


def check_repairs():
    model, own = DistributedDataParallel(mlp(12)), INPUTS[dist.get_rank() :: 2]
    assert skipscope.repair(model, own, dry_run=True).changes
    with pytest.raises(skipscope.ModelError, match="Repair the model before you wrap it"):
        skipscope.repair(model, own)
    torch.testing.assert_close(model.module.state_dict(), mlp(12).state_dict(), rtol=0, atol=0)


def check():
    check_repairs()
    check_reducers()
    check_one_process_alone()
