"""Whole batches, fitted to a model's input and standardised."""

import math

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from skipscope._utils.global_state import on_cpu
from skipscope.data.images import covering_size, fit_image, image_shape
from skipscope.data.preprocessing import Preprocessing, unstandardised
from skipscope.data.processors import flips_channels
from skipscope.data.sets import Data
from skipscope.data.splits import ImageFiles, Split, Tensors, pixel_range_of
from skipscope.errors import InputError

LUMA = (0.299, 0.587, 0.114)
MAX_SAMPLED_VALUES = 2**23  # 32 MB of float32, to estimate the mean and standard deviation from
MAX_SAMPLED_FILES = 512  # each must be decoded


@on_cpu()
def fit_preprocessing(
    data: Data, shape: tuple[int, ...] | None = None, *, tokens: bool = False
) -> Preprocessing:
    """Standardise by the training split: images by channel, tables by column, other arrays as a whole.

    `shape` is that of the model's input, where it differs from the data's. Large sets are sampled.
    With `tokens`, the data are ids, and pass unchanged.
    """
    if tokens:
        return Preprocessing(shape=data.shape, mean=(), std=(), table=data.table)
    shape, split = tuple(shape or data.shape), data.train
    crop = split.preprocessing.crop if isinstance(split, ImageFiles) else 1.0
    raw = unstandardised(shape, crop=crop)
    count = max(16, MAX_SAMPLED_VALUES // max(math.prod(shape), math.prod(data.shape)))
    order = torch.randperm(len(split), generator=torch.Generator().manual_seed(0))
    stored = take(
        split.fitted(raw), order[: count if isinstance(split, Tensors) else min(count, MAX_SAMPLED_FILES)]
    )
    values = prepare(stored, raw)

    table = len(data.shape) == 1 == len(shape) and stored.dtype != torch.uint8
    by_axis = table or len(shape) == 3
    std, mean = torch.std_mean(
        values.transpose(0, 1).flatten(1) if by_axis else values.view(1, -1), 1, correction=0
    )
    std = torch.where(std > 1e-6 * mean.abs(), std, 1.0)  # a constant column stays constant
    return Preprocessing(
        shape=shape,
        mean=tuple(mean.tolist()),
        std=tuple(std.tolist()),
        crop=crop,
        table=data.table,
        pixel_range=pixel_range_of(split),
    )


def take(split: Split, indices: Tensor) -> Tensor:
    if isinstance(split, Tensors):
        return split.inputs[indices]
    return torch.stack([split[index][0] for index in indices.tolist()])


def prepare(batch: Tensor, preprocessing: Preprocessing) -> Tensor:
    """A float32 batch of the preprocessing's shape, standardised. Token ids stay as they are.

    Images that have that shape already are not resized or cropped again.
    """
    if not preprocessing.mean:
        return batch.long()
    # A mean above 1 comes from larger numbers, such as 16-bit arrays, of which these bytes are a dark part.
    are_pixels = batch.dtype == torch.uint8 and max(preprocessing.mean) <= 1
    values = batch / 255 if are_pixels else batch.float()
    if tuple(values.shape[1:]) != tuple(preprocessing.shape):
        values = _reshape(values, preprocessing)
    if flips_channels(preprocessing):
        values = values.flip(1)
    per_channel = (-1,) + (1,) * (values.ndim - 2)
    mean, std = (values.new_tensor(v).view(per_channel) for v in (preprocessing.mean, preprocessing.std))
    return (values - mean).div_(std)


def _reshape(values: Tensor, preprocessing: Preprocessing) -> Tensor:
    found, shape = tuple(values.shape[1:]), tuple(preprocessing.shape)
    if math.prod(found) == math.prod(shape) and len(found) != len(shape):
        return values.reshape(-1, *shape)
    if len(found) == 2 and len(shape) == 3:
        values, found = values[:, None], (1, *found)
    target = image_shape(shape)
    if target is None or len(found) != 3 or found[0] not in (1, 3):
        raise InputError(
            f"Each example has shape {found}, but the model takes {shape}. "
            "Choose data of that shape, or build the model for this one."
        )
    channels, height, width = target
    if channels < found[0]:
        values = (values * values.new_tensor(LUMA).view(3, 1, 1)).sum(1, keepdim=True)
    if found[1:] != (height, width) and preprocessing.processor:
        images = values.expand(-1, channels, -1, -1)
        values = torch.stack([_process(image, height, width, preprocessing) for image in images])
    elif found[1:] != (height, width):
        size = covering_size((found[1], found[2]), (height, width), preprocessing.crop)
        mode = "bicubic" if preprocessing.interpolation == "bicubic" else "bilinear"
        top, left = round((size[0] - height) / 2), round((size[1] - width) / 2)
        values = F.interpolate(values, size, mode=mode, antialias=True)
        values = values[:, :, top : top + height, left : left + width]
    return values.expand(-1, channels, -1, -1).reshape(-1, *shape)


def _process(values: Tensor, height: int, width: int, preprocessing: Preprocessing) -> Tensor:
    """Processors take 8-bit images. Values outside 0 to 1 are scaled to fit, and back afterwards."""
    low, high = values.min().clamp(max=0), values.max().clamp(min=1)
    pixels = ((values - low) * (255 / (high - low))).round().byte().permute(1, 2, 0).squeeze(2)
    fitted = fit_image(Image.fromarray(pixels.cpu().numpy()), height, width, preprocessing)
    return fitted.to(values) / 255 * (high - low) + low
