"""What the batches of all fields share: makers, random draws and padding."""

from functools import partial, wraps

import torch

BATCH = 8
IGNORED = -100


def maker(function):
    """Makes a call of `function` return a maker, which does the work later."""
    return wraps(function)(lambda *args, **keywords: partial(function, *args, **keywords))


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def standardised(values, dim):
    return (values - values.mean(dim, keepdim=True)) / values.std(dim, keepdim=True)


def _made(value):
    return value() if callable(value) else value


@maker
def positional(*parts):
    """A tuple of makers' results and constants."""
    return tuple(map(_made, parts))


@maker
def named(*dicts, **parts):
    """The keywords that the makers in `dicts` return, and further makers' results and constants."""
    merged = {key: value for make in dicts for key, value in make().items()}
    return merged | {key: _made(part) for key, part in parts.items()}


@maker
def noise(*shape, seed=0):
    return torch.randn(shape, generator=seeded(seed))


@maker
def classes(number=10, count=BATCH):
    return torch.randint(number, (count,), generator=seeded())


@maker
def padding_mask(length, side="right", count=BATCH):
    """1 on real positions. The first sequence is full, and the last one half as long."""
    mask = torch.arange(length) < torch.linspace(length, length // 2, count).long()[:, None]
    return (mask.flip(1) if side == "left" else mask).long()


@maker
def padded(key, values, mask_key="attention_mask", side="right", dtype=torch.long):
    """Keywords with sequences along axis 1 that are padded with zeros, and their mask."""
    batch = values()
    mask = padding_mask(batch.shape[1], side, len(batch))()
    batch[mask == 0] = 0
    return {key: batch, mask_key: mask.to(dtype)}
