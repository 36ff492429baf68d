"""Optimisers that wait for their rate, and schedules that give the share of that rate at each step."""

import math
from functools import partial

from torch import optim


def sgd(momentum=0.0, decay=0.0, nesterov=False):
    """Stochastic gradient descent."""
    return partial(optim.SGD, momentum=momentum, weight_decay=decay, nesterov=nesterov)


def adam(beta1=0.9, beta2=0.999, eps=1e-8, decay=0.0):
    """Adam, whose weight decay is added to the gradient."""
    return partial(optim.Adam, betas=(beta1, beta2), eps=eps, weight_decay=decay)


def adamw(decay=0.01, beta2=0.999):
    """Adam with decoupled weight decay."""
    return partial(optim.AdamW, betas=(0.9, beta2), weight_decay=decay)


def rmsprop(alpha=0.99, momentum=0.0):
    """RMSprop."""
    return partial(optim.RMSprop, alpha=alpha, momentum=momentum)


def constant(step):
    """The full rate throughout."""
    return 1.0


def warm_up(length):
    """A linear rise, and then the full rate."""
    return lambda step: min(1.0, (step + 1) / length)


def one_cycle(peak, end):
    """A cosine rise from a twenty-fifth of the rate, and a cosine fall to nothing."""

    def share(step):
        if step < peak:
            return 1 - 0.96 * math.cos(math.pi / 2 * step / peak) ** 2
        return math.cos(math.pi / 2 * (step - peak) / (end - peak)) ** 2

    return share


def step_decay(period):
    """A fall to a fifth after every period."""
    return lambda step: 0.2 ** (step // period)


def restarts(period):
    """A cosine fall that starts again at the full rate after every period."""
    return lambda step: math.cos(math.pi / 2 * (step % period) / period) ** 2
