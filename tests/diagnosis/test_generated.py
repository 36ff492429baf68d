"""Whatever the architecture, a model that runs gets a verdict, and is left as it was."""

import random
import warnings

import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

import skipscope
from tests.repairing.networks import Block

TOKENS = 4


def channels_first(layer):
    return Block(lambda x, f: f(x.transpose(1, 2)).transpose(1, 2), layer)


def as_image(*layers):
    def forward(x, f):
        return f(x.mT.unflatten(2, (2, 2))).flatten(2).mT

    return Block(forward, nn.Sequential(*layers))


def attention_by_hand(x, projection):
    queries, keys, values = projection(x).chunk(3, -1)
    future = torch.ones(TOKENS, TOKENS, dtype=torch.bool).triu(1)
    return (queries @ keys.mT).masked_fill(future, -torch.inf).softmax(-1) @ values


def routed(x, router, *experts):
    tokens = x.flatten(0, 1)
    weights, choices = router(tokens).softmax(-1).topk(2)
    mixed = torch.zeros_like(tokens)
    for number, expert in enumerate(experts):
        rows, ranks = torch.where(choices == number)
        mixed.index_add_(0, rows, expert(tokens[rows]) * weights[rows, ranks, None])
    return mixed.view_as(x)


def switched(x, router, *experts):
    choices, mixed = router(x).argmax(-1), torch.zeros_like(x)
    for number, expert in enumerate(experts):
        mixed[choices == number] = expert(x[choices == number])
    return mixed


def unrolled(x, cell):
    states = [None]
    for token in x.unbind(1):
        states.append(cell(token, states[-1]))
    return torch.stack(states[1:], 1)


def dense(width, count):
    return [nn.Linear(width, width) for _ in range(count)]


# Each maps [batch, TOKENS, width] to the same shape.
LAYERS = {
    "linear": lambda w: nn.Linear(w, w),
    "unbiased": lambda w: nn.Linear(w, w, bias=False),
    "frozen": lambda w: nn.Linear(w, w).requires_grad_(False),
    "twice": lambda w: Block(lambda x, f: f(f(x).tanh()), nn.Linear(w, w)),
    "weight norm": lambda w: nn.utils.parametrizations.weight_norm(nn.Linear(w, w)),
    "spectral norm": lambda w: nn.utils.parametrizations.spectral_norm(nn.Linear(w, w)),
    "einsum": lambda w: Block(lambda x, f: torch.einsum("bti,oi->bto", x, f.weight), nn.Linear(w, w)),
    "bilinear": lambda w: Block(lambda x, f: f(x, x), nn.Bilinear(w, w, w)),
    "token mixing": lambda w: channels_first(nn.Linear(TOKENS, TOKENS)),
    "relu": lambda w: nn.Sequential(nn.Linear(w, w), nn.ReLU(inplace=True)),
    "gelu": lambda w: nn.GELU(),
    "sigmoid": lambda w: nn.Sigmoid(),
    "prelu": lambda w: nn.PReLU(),
    "rrelu": lambda w: nn.RReLU(),
    "softmax": lambda w: nn.Softmax(-1),
    "glu": lambda w: nn.Sequential(nn.Linear(w, 2 * w), nn.GLU()),
    "maxout": lambda w: Block(lambda x, f, g: torch.max(f(x), g(x)), *dense(w, 2)),
    "select": lambda w: Block(lambda x: torch.where(x > 0, x, 0.1 * x)),
    "rounding": lambda w: Block(lambda x: x + (x.round() - x).detach()),
    "noise": lambda w: Block(lambda x: x + 0.1 * torch.randn_like(x) * random.random() * np.random.rand()),
    "dropout": lambda w: nn.Dropout(0.3),
    "drop path": lambda w: Block(lambda x: x * x.new_empty(len(x), 1, 1).bernoulli_(0.8)),
    "layer norm": nn.LayerNorm,
    "rms norm": nn.RMSNorm,
    "batch norm": lambda w: channels_first(nn.BatchNorm1d(w)),
    "group norm": lambda w: channels_first(nn.GroupNorm(1, w)),
    "instance norm": lambda w: channels_first(nn.InstanceNorm1d(w, track_running_stats=True)),
    "unit length": lambda w: Block(lambda x: F.normalize(x, dim=-1)),
    "convolution": lambda w: channels_first(nn.Conv1d(w, w, 3, padding=2, dilation=2)),
    "depthwise": lambda w: channels_first(nn.Conv1d(w, w, 3, padding=1, groups=w, padding_mode="circular")),
    "down and up": lambda w: as_image(nn.MaxPool2d(2), nn.ConvTranspose2d(w, w, 2, 2)),
    "upsampling": lambda w: as_image(nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(w, w, 3)),
    "pooling": lambda w: channels_first(nn.AvgPool1d(3, 1, 1)),
    "excitation": lambda w: Block(lambda x, f: x * f(x.mean(1, keepdim=True)).sigmoid(), nn.Linear(w, w)),
    "shift": lambda w: Block(lambda x: F.pad(x, (0, 0, 1, -1)) + x.roll(1, 2)),
    "running sum": lambda w: Block(lambda x: x.cumsum(1)),
    "fourier": lambda w: Block(lambda x: torch.fft.fft2(x).real),
    "attention": lambda w: Block(lambda x, f: f(x, x, x)[0], nn.MultiheadAttention(w, 1, batch_first=True)),
    "attention by hand": lambda w: Block(attention_by_hand, nn.Linear(w, 3 * w)),
    "encoder": lambda w: nn.TransformerEncoderLayer(w, 1, w, batch_first=True),
    "lstm": lambda w: Block(lambda x, f: f(x)[0], nn.LSTM(w, w, 2, batch_first=True)),
    "unrolled": lambda w: Block(unrolled, nn.GRUCell(w, w)),
    "routed": lambda w: Block(routed, nn.Linear(w, 3), *dense(w, 3)),
    "switched": lambda w: Block(switched, nn.Linear(w, 3), *dense(w, 3)),
}
JOINS = {
    "residual": lambda f, w: Block(lambda x, f: x + f(x.clone()), f),
    "in place": lambda f, w: Block(lambda x, f: f(x).clone().add_(x), f),
    "highway": lambda f, w: Block(lambda x, f, g: torch.lerp(x, f(x), g(x).sigmoid()), f, nn.Linear(w, w)),
    "product": lambda f, w: Block(lambda x, f: x * f(x), f),
    "concatenated": lambda f, w: Block(lambda x, f, g: g(torch.cat([x, f(x)], -1)), f, nn.Linear(2 * w, w)),
}
HEADS = {
    "none": lambda w: nn.Identity(),
    "each token": lambda w: nn.Linear(w, 3),
    "mean": lambda w: Block(lambda x, f: f(x.mean(1)), nn.Linear(w, 3)),
    "last token": lambda w: Block(lambda x, f: {"logits": f(x[:, -1]), "hidden": x}, nn.Linear(w, 3)),
    "probabilities": lambda w: nn.Sequential(nn.Flatten(), nn.Linear(TOKENS * w, 3), nn.Softmax(1)),
    "score": lambda w: Block(lambda x, f: f(x.amax(1)).squeeze(1), nn.Linear(w, 1)),
}

bodies = st.recursive(
    st.sampled_from(list(LAYERS)),
    lambda parts: st.tuples(st.sampled_from(list(JOINS)), st.lists(parts, min_size=1, max_size=3)),
    max_leaves=3,
)
cases = st.fixed_dictionaries(
    {
        "body": st.lists(bodies, min_size=1, max_size=4),
        "head": st.sampled_from(list(HEADS)),
        "width": st.sampled_from([8, 5, 2, 1]),
        "count": st.sampled_from([12, TOKENS, 2]),
        "gain": st.sampled_from([1, 1, 1, 0, 1e-3, 30, 1e12]),
        "dtype": st.sampled_from([torch.float32, torch.float32, torch.float64]),
        "ids": st.booleans(),
        "training": st.booleans(),
        "labelled": st.booleans(),
    }
)


def build(part, width):
    if isinstance(part, str):
        return LAYERS[part](width)
    if isinstance(part, list):
        return nn.Sequential(*(build(each, width) for each in part))
    return JOINS[part[0]](build(part[1], width), width)


def make(body, head, width, count, gain, dtype, ids, training, labelled):
    torch.manual_seed(0)
    stem = nn.Embedding(99, width) if ids else nn.Linear(3, width)
    model = nn.Sequential(stem, build(body, width), HEADS[head](width)).to(dtype).train(training)
    for weight in model.parameters():
        weight.data.mul_(gain).add_(0)  # which turns −0 into 0
    stem.weight.grad = torch.randn_like(stem.weight)
    inputs = torch.randint(99, (count, TOKENS)) if ids else torch.randn(count, TOKENS, 3, dtype=dtype)
    model(inputs)
    return model, inputs, torch.arange(count) % 3 if labelled else None


def state(model, inputs):
    gradients = [weight.grad for weight in model.parameters()]
    tensors = [inputs, *model.parameters(), *model.buffers(), *gradients, torch.get_rng_state()]
    return (
        [None if each is None else (each.detach().numpy().tobytes(), each.requires_grad) for each in tensors],
        [(each.training, len(each._forward_hooks), len(each._forward_pre_hooks)) for each in model.modules()],
        random.getstate(),
        np.random.get_state()[1].tobytes(),
        np.random.get_state()[2],
    )


def check(case):
    model, inputs, labels = make(**case)
    before = state(model, inputs)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)  # which reports a bug in the theory
        diagnosis = skipscope.diagnose(model, inputs, labels=labels)
    assert (
        diagnosis.predicted
        or any("Theory has no rule" in note for note in diagnosis.notes)
        or diagnosis.verdict == "failing"
    )
    assert diagnosis.verdict.replace("_", " ").upper() in str(diagnosis)
    assert state(model, inputs) == before
    skipscope.repair(model, inputs, labels=labels, dry_run=True)
    assert state(model, inputs) == before


@settings(max_examples=50, phases=[Phase.explicit, Phase.generate])
@given(cases)
def test_a_model_that_runs_is_diagnosed_and_left_as_it_was(case):
    check(case)
