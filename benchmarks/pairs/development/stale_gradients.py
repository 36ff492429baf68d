"""Gradients that are not cleared between steps."""

from torch import nn
from torch.nn import functional as F
from torch.nn.utils import clip_grad_value_
from torch.optim import SGD

from benchmarks.pairs.data import digits, factors, spirals, split
from benchmarks.pairs.loops import backward, every
from benchmarks.pairs.networks import image_net, mlp, small_cnn
from benchmarks.pairs.registry import Setup, accuracy, case, classification, regression


@case("stale_gradients", fitted=True, reported=True)
def forgotten_zero_grad(fixed):
    """Gradients are never cleared, so each step adds all the earlier ones."""

    def step(model, optimizer, batch):
        loss = F.cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
        if fixed:
            optimizer.zero_grad()
        return loss

    batches, test = split(*digits(1, 8, 8))
    model = small_cnn()
    return Setup(
        model, SGD(model.parameters(), 0.05, 0.9), batches, F.cross_entropy, 150, accuracy(test), step
    )


@case("stale_gradients")
def only_head_gradients_reset(fixed):
    """Gradients are set to None by hand, but only those of the head that was once trained alone."""

    def step(model, optimizer, batch):
        for parameter in (model if fixed else model.head).parameters():
            parameter.grad = None
        loss = backward(model, batch)
        optimizer.step()
        return loss

    model = image_net()
    return classification(digits(1, 8, 8), model, SGD(model.parameters(), 0.05, 0.9), 200, size=32, step=step)


@case("stale_gradients")
def decoder_optimizer_never_cleared(fixed):
    """An encoder and a decoder each have an optimiser, and the encoder's is cleared twice."""

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        (second if fixed else optimizer).zero_grad()
        loss = backward(model, batch, F.mse_loss)
        optimizer.step()
        second.step()
        return loss

    x, model = factors(), nn.Sequential(mlp(16, 32, 4), mlp(4, 32, 16))
    second = SGD(model[1].parameters(), 0.05, 0.9)
    return regression((x, x), model, SGD(model[0].parameters(), 0.05, 0.9), 300, step=step)


@case("stale_gradients")
def accumulation_never_starts_afresh(fixed):
    """Gradients are accumulated over two batches and clipped, and are not cleared after the step."""

    def step(model, optimizer, batch):
        loss = F.cross_entropy(model(batch[0]), batch[1])
        (loss / 2).backward()
        if due():
            clip_grad_value_(model.parameters(), 1.0)
            optimizer.step()
            if fixed:
                optimizer.zero_grad()
        return loss

    model, due = mlp(2, 48, 48, 3), every(2)
    return classification(spirals(), model, SGD(model.parameters(), 0.1, 0.9), 400, size=32, step=step)
