"""Finds out whether dense targets, such as masks, lie where their images do.

It compares the edges of each image with those of its target, as that is and flipped, turned or shifted. Some
such move always fits a little by chance, so it counts only if no other example's target fits nearly as well.
"""

from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import compress, islice, permutations, product

import torch
import torch.nn.functional as F
from torch import Tensor

from skipscope._utils.global_state import fork_rng
from skipscope.capture import Batch
from skipscope.diagnosis.facts import collector
from skipscope.trials.training_setup import TrainingSetup

_FEWEST_EXAMPLES, _MOST_EXAMPLES, _MOST_BATCHES = 8, 64, 32
_SHORTEST_SIDE, _LONGEST_SIDE = 8, {2: 64, 3: 16}
"""Images and volumes are averaged down to the longest."""
_MOST_CHANNELS, _MOST_CLASSES, _COLOURS = 16, 32, 4
_RIVALS = 15
"""The number of other examples whose targets are tried."""
_OVER_RIVALS, _OVER_UNMOVED = 1.3, 2
"""A move must fit so many times better than any of theirs, and than the target as it is."""


@dataclass(frozen=True)
class Alignment:
    """Each counter gives, for each move, the examples whose targets it clearly fits. Move 0 is none."""

    examples: int
    turns: Counter[int]
    """With the flips."""
    shifts: Counter[int]
    """Only for masks of single pictures, since the later frames of a video are shifted by design."""


@collector
def alignment(setup: TrainingSetup) -> Alignment | None:
    if _dense_pair(setup.batch) is None:
        return None
    with fork_rng(), closing(_examples(setup)) as examples:
        found = list(islice(examples, _MOST_EXAMPLES))
    if len(found) < _FEWEST_EXAMPLES:
        return None
    images, targets, are_masks = zip(*found, strict=True)
    first, second = torch.stack(images), torch.stack(targets)
    rivals = [second.roll(each, 0) for each in range(min(_RIVALS + 1, len(found)))]
    turned = torch.stack(list(_turns(first)), 1).flatten(2)
    turns = _clear_moves(turned @ each.flatten(1)[..., None] for each in rivals)
    shifts = _clear_moves(_shifted_fits(first, each) for each in rivals) if all(are_masks) else Counter()
    return Alignment(len(found), turns, shifts)


def _examples(setup: TrainingSetup) -> Generator[tuple[Tensor, Tensor, bool], None, None]:
    """The edges of each image and of its target, and whether that is a mask. Repeats are left out."""
    size, seen = None, set[float]()
    with closing(setup.batches()) as batches:
        for batch in islice(batches, _MOST_BATCHES):
            if (pair := _dense_pair(batch)) is None:
                return
            longest = _LONGEST_SIDE[pair[0].ndim - 2]
            size = size or [
                min(*sides, longest) for sides in zip(*(each.shape[2:] for each in pair), strict=True)
            ]
            if len(size) != pair[0].ndim - 2:
                return
            for image, target in zip(*(each.detach()[:, :_MOST_CHANNELS] for each in pair), strict=True):
                image, target = image.cpu().float(), target.cpu()
                is_mask = _has_few_values(target) and not _has_few_values(image) and len(image) in (1, 3)
                first, second = _edges(image, size), _edges(_as_picture(target), size)
                key = float(first.abs().sum() + second.abs().sum())
                if first.isfinite().all() and second.isfinite().all() and key not in seen:
                    seen.add(key)
                    yield first, second, is_mask


def _dense_pair(batch: Batch) -> tuple[Tensor, Tensor] | None:
    """As (examples, channels, *sides). None if a further input might tell the model how the target lies."""
    targets = batch.target_tensors or batch.tensors[1:2]
    if not targets or not batch.tensors or batch.listed or batch.axis:
        return None
    image, *others = batch.tensors
    if image.ndim not in (4, 5) or not _is_plain(image):
        return None
    if not all(batch.is_mask(each) or any(each is target for target in targets) for each in others):
        return None
    image = _channels_first(image)
    for target in filter(_is_plain, targets):
        if target.ndim in (image.ndim - 1, image.ndim) and len(target) == len(image):
            target = _channels_first(target) if target.ndim == image.ndim else target[:, None]
            if min(*image.shape[2:], *target.shape[2:]) >= _SHORTEST_SIDE:
                return image, target
    return None


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_complex() and tensor.numel() > 0


def _channels_first(images: Tensor) -> Tensor:
    return images.movedim(-1, 1) if images.shape[-1] <= _COLOURS < images.shape[1] else images


def _has_few_values(tensor: Tensor) -> bool:
    return len(tensor.flatten()[:: tensor.numel() // 4096 + 1].float().unique()) <= _MOST_CLASSES


def _as_picture(target: Tensor) -> Tensor:
    """Each class gets a colour, since the distance between two classes' numbers means nothing."""
    if target.is_floating_point():
        return target.float()
    return torch.cat([torch.sin(target.float() * (each + 1)) for each in range(_COLOURS)])


def _edges(picture: Tensor, size: list[int]) -> Tensor:
    """How much steeper it is at each place than round about, as a unit vector. NaN if it is flat."""
    picture = F.interpolate(picture[None], size, mode="area")[0]
    slopes = torch.stack(torch.gradient(picture, dim=list(range(1, picture.ndim))))
    edges = slopes.square().sum((0, 1)).sqrt()[None]
    pool = F.avg_pool2d if len(size) == 2 else F.avg_pool3d
    edges = (edges - pool(edges, 5, 1, 2, count_include_pad=False))[0]
    return edges / edges.norm()


def _turns(images: Tensor) -> Iterator[Tensor]:
    """Every flip and quarter turn that keeps their shape. The first leaves them as they are."""
    axes = range(1, images.ndim)
    for order, flips in product(permutations(axes), product([False, True], repeat=len(axes))):
        if (turned := images.permute(0, *order)).shape == images.shape:
            yield turned.flip(list(compress(axes, flips)))


def _shifted_fits(images: Tensor, targets: Tensor) -> Tensor:
    """For each cyclic shift. Those of one pixel count as none, since a mask's outline is seldom exact."""
    axes = list(range(1, images.ndim))
    spectrum = torch.fft.fftn(images, dim=axes) * torch.fft.fftn(targets, dim=axes).conj()
    fits = torch.fft.ifftn(spectrum, dim=axes).real.roll([1] * len(axes), axes)
    near = fits[:, *[slice(3)] * len(axes)]
    return torch.cat([near.flatten(1).amax(1, keepdim=True), fits.flatten(1)], 1)


def _clear_moves(fits: Iterator[Tensor]) -> Counter[int]:
    """From the correlation for each example and move: first with its own target, and then with each rival."""
    own = next(fits).flatten(1)
    chance = torch.stack([each.flatten(1).amax(1) for each in fits]).amax(0)
    best, moves = own.max(1)
    moves = moves * (best > _OVER_UNMOVED * own[:, 0])
    return Counter(moves[best > _OVER_RIVALS * chance.clamp(min=0)].tolist())
