"""A small network, and the ways of training it that several tests share."""

import copy
import random

import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import optimizer as optimizer_module

import skipscope

STEPS = 70


def network(outputs=4):
    layers = nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, outputs)
    return nn.Sequential(*layers)


def batch(size=32):
    inputs = torch.randn(size, 8)
    return inputs, inputs[:, :4].argmax(1)


def loss_of(model, size=32):
    inputs, labels = batch(size)
    return F.cross_entropy(model(inputs), labels)


def usual(model, optimizer, step):
    optimizer.zero_grad()
    loss_of(model).backward()
    optimizer.step()


def repeated(one_step, steps=STEPS):
    def train():
        model = network()
        optimizer = optim.Adam(model.parameters(), 0.02)
        for step in range(steps):
            one_step(model, optimizer, step)
        return model

    train.__name__ = one_step.__name__
    return train


def from_seed(train):
    random.seed(0)
    torch.manual_seed(0)
    return train().state_dict(), torch.rand(3), random.random()


def hooks():
    hooked = optimizer_module._global_optimizer_pre_hooks, optimizer_module._global_optimizer_post_hooks
    replaced = nn.Module.__call__, torch.Tensor.backward, torch.autograd.backward, torch.amp.GradScaler.scale
    return *replaced, *map(dict, hooked), torch._C._len_torch_function_stack()


def watched(train, **options):
    with skipscope.watch(**options) as run:
        train()
    return run


def codes(run):
    return [each.code for each in run.findings]


def never_cleared(model, optimizer, step):
    loss_of(model).backward()
    optimizer.step()


def without_step(model, optimizer, step):
    optimizer.zero_grad()
    loss_of(model).backward()


def mlp(outputs, inputs=8, middle=nn.Identity):
    return nn.Sequential(nn.Linear(inputs, 32), middle(32), nn.ReLU(), nn.Linear(32, outputs))


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def trained(loss_of, outputs=4, steps=40, rate=3e-3, **options):
    """`loss_of` takes the model, a frozen copy of it and the step's number."""

    def train():
        model = mlp(outputs, **options)
        frozen, optimizer = copy.deepcopy(model).requires_grad_(False), optim.Adam(model.parameters(), rate)
        for number in range(steps):
            step(optimizer, loss_of(model, frozen, number))

    return watched(train)
