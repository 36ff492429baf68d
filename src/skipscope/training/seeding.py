"""Randomness that depends only on the seed and the place in the run.

Nothing random is carried from step to step, so a resumed run repeats an unbroken one, and an example is
augmented in the same way whichever process or worker it falls to.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

ORDER, AUGMENTATION, MODEL, LOADING = range(4)


def derive(seed: int, purpose: int, *place: int) -> int:
    return int(np.random.SeedSequence([seed, purpose, *place]).generate_state(1)[0])


@lru_cache(maxsize=2)
def shuffled(size: int, seed: int, epoch: int) -> Tensor:
    return torch.randperm(size, generator=torch.Generator().manual_seed(derive(seed, ORDER, epoch)))


@lru_cache(maxsize=4)
def draws(size: int, seed: int, epoch: int) -> Tensor:
    """Three uniform numbers for each example."""
    return torch.rand(size, 3, generator=torch.Generator().manual_seed(derive(seed, AUGMENTATION, epoch)))
