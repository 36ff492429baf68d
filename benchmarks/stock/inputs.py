"""Deterministic batches. Each public function returns a maker: a function without arguments."""

import json
import math
import os
from functools import cache, partial, wraps
from pathlib import Path

import torch
from torch.nn import functional as F

BATCH = 8
VOCABULARY = 1000
MASK_TOKEN = 3
FIRST_WORD = 4  # lower ids are special tokens
IGNORED = -100
SAMPLE_RATE = 16_000
NODE_FEATURES = 32
_MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
_STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


def maker(function):
    """Makes a call of `function` return a maker, which does the work later."""
    return wraps(function)(lambda *args, **keywords: partial(function, *args, **keywords))


def _generator(seed=0):
    return torch.Generator().manual_seed(seed)


def _standardised(values, dim):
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
    return torch.randn(shape, generator=_generator(seed))


@maker
def classes(number=10, count=BATCH):
    return torch.randint(number, (count,), generator=_generator())


@maker
def padding_mask(length, side="right", count=BATCH):
    """1 on real positions. The first sequence is full, and the last one half as long."""
    mask = torch.arange(length) < torch.linspace(length, length // 2, count).long()[:, None]
    return (mask.flip(1) if side == "left" else mask).long()


# Images


@cache
def _photos(count, size):
    from benchmarks import architectures

    return architectures.photos(count, size)


@maker
def photos(size=64, count=BATCH):
    """Standardised with ImageNet's statistics."""
    return _photos(count, size).clone()


@maker
def pixels(size=64, count=BATCH, low=0.0):
    """Photos with values from `low` to 1."""
    return low + (1 - low) * (_photos(count, size) * _STD + _MEAN).clamp(0, 1)


@maker
def gray(size=64, count=BATCH):
    """Photos with one channel, from 0 to 1."""
    return pixels(size, count)().mean(1, keepdim=True)


@maker
def shifted(images):
    return images().roll((1, 2), (-2, -1))


def _pan(images, frames, size):
    return torch.stack([images[..., step : step + size, step : step + size] for step in range(frames)], 2)


@maker
def clips(size=32, frames=4, count=BATCH, time_axis=2):
    """A camera that moves over each photo: (count, 3, frames, size, size), or with time on axis 1."""
    return _pan(_photos(count, size + frames), frames, size).movedim(2, time_axis).contiguous()


@maker
def volumes(size=16, count=BATCH):
    """Standardised cubes with one channel."""
    return _standardised(clips(size, size, count)().mean(1, keepdim=True), (1, 2, 3, 4))


@maker
def frame_pairs(size, count):
    """Two frames from −1 to 1, four pixels apart."""
    images = pixels(size + 4, count, low=-1.0)()
    return {"image1": images[..., :size, :size].clone(), "image2": images[..., 4:, 4:].clone()}


@cache
def _coco(size):
    """Square photos from 0 to 1, each with its corner boxes from 0 to 1 and its classes."""
    from PIL import Image
    from torchvision.transforms.functional import to_tensor

    root = Path(os.environ["SKIPSCOPE_DATA"]) / "coco-tiny"
    index = json.loads((root / "annotations" / "instances_train2017.json").read_text())
    samples = []
    for image in index["images"]:
        objects = [a for a in index["annotations"] if a["image_id"] == image["id"] and not a["iscrowd"]]
        if objects and len(samples) < BATCH:
            boxes = torch.tensor([a["bbox"] for a in objects])
            boxes /= torch.tensor([image["width"], image["height"]] * 2)
            boxes[:, 2:] += boxes[:, :2]
            photo = Image.open(root / "train2017" / image["file_name"]).convert("RGB").resize((size, size))
            samples.append((to_tensor(photo), boxes, torch.tensor([a["category_id"] for a in objects])))
    return samples


@maker
def detection(size=64):
    """COCO's images and targets, as torchvision's detectors take them."""
    targets = [{"boxes": boxes * size, "labels": labels.clone()} for _, boxes, labels in _coco(size)]
    return [image.clone() for image, _, _ in _coco(size)], targets


@maker
def set_prediction(size=64):
    """COCO's images and targets, as the detectors of transformers take them."""
    images = torch.stack([image for image, _, _ in _coco(size)])
    targets = [
        {
            "boxes": torch.cat([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]], 1),
            "class_labels": labels.clone(),
        }
        for _, boxes, labels in _coco(size)
    ]
    return {"pixel_values": (images - _MEAN) / _STD, "labels": targets}


@maker
def pixel_classes(size=64, number=5):
    """A class for each pixel of `photos`, by its brightness."""
    return (gray(size)()[:, 0] * number).long().clamp(max=number - 1)


# Text


@cache
def _text(count, length):
    from benchmarks import architectures

    return architectures.text(count, length)


@maker
def tokens(length=32, count=BATCH, start=0, vocabulary=VOCABULARY):
    """Real text. Several words share each id of the small vocabulary."""
    return FIRST_WORD + _text(count, start + length)[:, start:] % (vocabulary - FIRST_WORD)


@maker
def text(labels=None, *, padding=None, pad=0, length=32, end=None):
    """Keywords for a text model of transformers.

    Args:
        labels: The task, if the model is to return its loss: "causal", "masked", "seq2seq" or "class".
        padding: "left" or "right", for a padded batch with an attention mask.
        pad: The id that fills the padding.
        length: Tokens in a sequence, with padding.
        end: An id to put last in each sequence.
    """
    ids = tokens(length)()
    real = padding_mask(length, padding)().bool() if padding else torch.ones_like(ids, dtype=torch.bool)
    if end is not None:
        ids[torch.arange(BATCH), (real * torch.arange(length)).argmax(1)] = end
    batch = {"input_ids": ids.masked_fill(~real, pad)}
    if padding:
        batch["attention_mask"] = real.long()
    if labels == "causal":
        batch["labels"] = ids.masked_fill(~real, IGNORED)
    elif labels == "masked":
        hidden = real & (torch.rand(ids.shape, generator=_generator()) < 0.15)
        batch["input_ids"][hidden] = MASK_TOKEN
        batch["labels"] = ids.masked_fill(~hidden, IGNORED)
    elif labels == "seq2seq":
        batch["labels"] = targets(padded=bool(padding))()
    elif labels == "class":
        batch["labels"] = classes(2)()
    elif labels is not None:
        raise ValueError(f"There is no task {labels!r}.")
    return batch


@maker
def targets(length=16, *, padded=False, vocabulary=VOCABULARY):
    """The words that follow those of `tokens`, for a decoder or a CTC loss."""
    ids = tokens(length, start=32, vocabulary=vocabulary)()
    return ids.masked_fill(padding_mask(length)() == 0, IGNORED) if padded else ids


@maker
def image_prompts(image_token, image_length):
    """Text that starts with a placeholder for each of an image's tokens, with labels on the words."""
    ids = torch.cat([torch.full((BATCH, image_length), image_token), tokens(16)()], 1)
    return {"input_ids": ids, "labels": ids.masked_fill(ids == image_token, IGNORED)}


# Audio


@maker
def waveforms(length=8000, *, channel_axis=False, std=1.0):
    """Like voiced speech: harmonics of a changing pitch, in syllables, over weak noise."""
    generator = _generator()
    time = torch.arange(length) / SAMPLE_RATE
    pitch, rate, phase = torch.rand(3, BATCH, 1, generator=generator)
    frequency = (90 + 160 * pitch) * (1 + 0.15 * torch.sin(2 * math.pi * (2 * time + phase)))
    angle = 2 * math.pi * frequency.cumsum(1) / SAMPLE_RATE
    orders = torch.arange(1, 21).view(-1, 1, 1)
    voice = (torch.rand(20, BATCH, 1, generator=generator) / orders * torch.sin(orders * angle)).sum(0)
    envelope = 0.1 + torch.sin(math.pi * ((3 + 3 * rate) * time + phase)) ** 2
    waves = std * _standardised(envelope * voice + 0.02 * torch.randn(BATCH, length, generator=generator), 1)
    return waves[:, None] if channel_axis else waves


@maker
def spectrograms(frames=64, bins=80, *, time_axis=1):
    """Standardised log power in bands: (batch, frames, bins), or with time on axis 2."""
    waves = waveforms(160 * frames)()
    power = torch.stft(waves, 400, 160, window=torch.hann_window(400), return_complex=True).abs() ** 2
    bands = F.adaptive_avg_pool1d(power[..., :frames].mT, bins)
    return _standardised((bands + 1e-6).log(), (1, 2)).movedim(1, time_axis).contiguous()


@maker
def padded(key, values, mask_key="attention_mask", side="right", dtype=torch.long):
    """Keywords with sequences along axis 1 that are padded with zeros, and their mask."""
    batch = values()
    mask = padding_mask(batch.shape[1], side, len(batch))()
    batch[mask == 0] = 0
    return {key: batch, mask_key: mask.to(dtype)}


# Time series


@maker
def series(length=96, channels=4, *, start=0, count=16, time_axis=1):
    """Part of 256 standardised hours with a daily cycle, a trend and a random walk."""
    generator = _generator()
    hours = torch.arange(256.0)[:, None]
    amplitude, phase, trend = torch.randn(3, count, 1, channels, generator=generator)
    steps, errors = torch.randn(2, count, 256, channels, generator=generator)
    values = amplitude * torch.sin(2 * math.pi * (hours / 24 + phase)) + trend * hours / 256
    values = _standardised(values + 0.1 * steps.cumsum(1) + 0.2 * errors, 1)
    return values[:, start : start + length].movedim(1, time_axis).contiguous()


@maker
def forecasting(past, future, *, left_padded=False):
    """Keywords for the probabilistic forecasters of transformers, with two features of time."""
    values = series(past + future, 1)()[..., 0]
    hours = torch.arange(past + future).expand_as(values)
    features = torch.stack([hours % 24 / 23 - 0.5, torch.log10(2.0 + hours)], -1)
    observed = padding_mask(past, "left", len(values))() if left_padded else torch.ones(len(values), past)
    return {
        "past_values": values[:, :past] * observed,
        "past_time_features": features[:, :past],
        "past_observed_mask": observed.float(),
        "future_values": values[:, past:],
        "future_time_features": features[:, past:],
    }


# Diffusion


@maker
def timesteps(scale=None):
    """Steps spread over 0 to 999, or fractions of `scale`."""
    steps = torch.linspace(20, 980, BATCH).long()
    return steps if scale is None else steps / 1000 * scale


@maker
def noisy(clean):
    """The samples of `clean` after `timesteps` steps of DDPM's linear schedule."""
    samples = clean()
    kept = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)[timesteps()()]
    kept = kept.view(-1, *[1] * (samples.ndim - 1))
    return kept.sqrt() * samples + (1 - kept).sqrt() * noise(*samples.shape)()


@maker
def latents(size=16, channels=4, *, as_tokens=False):
    """Standardised random projections of the photos' patches, in place of an autoencoder's codes."""
    filters = noise(channels, 3, 64 // size, 64 // size, seed=1)()
    codes = _standardised(F.conv2d(photos()(), filters, stride=64 // size), (0, 2, 3))
    return codes.flatten(2).mT.contiguous() if as_tokens else codes


@maker
def captions(width=64, *, pooled=False):
    """Random embeddings of real text, in place of a text encoder's output."""
    words = noise(VOCABULARY, width, seed=2)()[tokens(12)()]
    return _standardised(words.mean(1), 1) if pooled else words


@maker
def grid_positions(size):
    """A row (0, y, x) for each token of a square image."""
    steps = torch.arange(float(size))
    return F.pad(torch.cartesian_prod(steps, steps), (1, 0))


# Graphs


@maker
def communities(nodes=1000, relations=None):
    """One graph with 7 communities, whose nodes have their community's features plus noise."""
    generator = _generator()
    community = torch.randint(7, (nodes,), generator=generator)
    chance = torch.where(community[:, None] == community, 28 / nodes, 1 / nodes)
    linked = (torch.rand(nodes, nodes, generator=generator) < chance).triu(1)
    centres = torch.randn(7, NODE_FEATURES, generator=generator)
    features = 0.5 * centres[community] + torch.randn(nodes, NODE_FEATURES, generator=generator)
    graph = {"x": _standardised(features, 0), "edge_index": (linked | linked.T).nonzero().T.contiguous()}
    if relations:
        graph["edge_type"] = torch.randint(relations, graph["edge_index"].shape[1:], generator=generator)
    return graph


@maker
def molecules(*keys, count=32):
    """Random trees of 10 to 25 atoms in one batch, with one-hot atoms and bonds: the parts in `keys`."""
    generator = _generator()
    sizes = torch.randint(10, 26, (count,), generator=generator)
    batch = torch.arange(count).repeat_interleave(sizes)
    atoms = torch.arange(len(batch))
    first = (sizes.cumsum(0) - sizes)[batch]
    parents = (atoms - torch.randint(1, 4, atoms.shape, generator=generator)).maximum(first)
    bonds = torch.stack([atoms, parents])[:, atoms != first]
    frequencies = 1 / torch.arange(1.0, NODE_FEATURES + 1) ** 2
    elements = torch.multinomial(frequencies, len(atoms), replacement=True, generator=generator)
    parts = {
        "x": F.one_hot(elements, NODE_FEATURES).float(),
        "edge_index": torch.cat([bonds, bonds.flip(0)], 1),
        "edge_attr": F.one_hot(torch.randint(4, bonds.shape[1:], generator=generator), 4)
        .float()
        .repeat(2, 1),
        "batch": batch,
    }
    return {key: parts[key] for key in keys}


# Reinforcement learning


@maker
def observations(environment, count=32):
    """Every tenth state of a Gymnasium environment under random actions."""
    import gymnasium

    states = []
    with gymnasium.make(environment) as env:
        env.reset(seed=0)
        env.action_space.seed(0)
        for _ in range(10 * count):
            state, _, terminated, truncated, _ = env.step(env.action_space.sample())
            states.append(torch.tensor(state))
            if terminated or truncated:
                env.reset()
    return torch.stack(states[::10])


@maker
def actions(width, count=32):
    return 2 * torch.rand(count, width, generator=_generator()) - 1


@maker
def screens(size=84, count=16):
    """Stacks of four gray frames, as bytes."""
    return (255 * _pan(gray(size + 4, count)(), 4, size)[:, 0]).to(torch.uint8)


@maker
def trajectories(length=20):
    """Keywords for a Decision Transformer, padded on the left as in its paper's code."""
    batch = padded("states", series(length, 11, count=BATCH), side="left")()
    real = batch["attention_mask"][..., None]
    rewards = real * (1 + 0.1 * noise(BATCH, length, 1)())
    return batch | {
        "actions": real * actions(3, BATCH * length)().view(BATCH, length, 3),
        "rewards": rewards,
        "returns_to_go": real * rewards.flip(1).cumsum(1).flip(1) / length,
        "timesteps": (batch["attention_mask"].cumsum(1) - 1).clamp(min=0),
    }
