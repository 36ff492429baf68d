"""Random numbers that depend only on the seed and the position in the run.

Nothing random is carried from step to step, so a resumed run repeats an unbroken one, and an example is
augmented in the same way whichever process or worker loads it.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

ORDER, AUGMENTATION, FORWARD, LOADING = range(4)
"""The purposes of random numbers. FORWARD is for all that the model itself draws, as dropout does."""


def derive_seed(seed: int, purpose: int, *position: int) -> int:
    return int(np.random.SeedSequence([seed, purpose, *position]).generate_state(1)[0])


@lru_cache(maxsize=2)
def shuffled(size: int, seed: int, epoch: int) -> Tensor:
    return torch.randperm(size, generator=torch.Generator().manual_seed(derive_seed(seed, ORDER, epoch)))


def batch_indices(examples: int, size: int, seed: int, step: int) -> Tensor:
    """The examples of a step's batch. Each epoch drops the remainder of its own shuffle."""
    epoch, position = divmod(step, examples // size)
    return shuffled(examples, seed, epoch)[position * size : (position + 1) * size]


@lru_cache(maxsize=4)
def uniform_per_example(size: int, seed: int, epoch: int) -> Tensor:
    """Three uniform numbers for each example."""
    return torch.rand(
        size, 3, generator=torch.Generator().manual_seed(derive_seed(seed, AUGMENTATION, epoch))
    )
