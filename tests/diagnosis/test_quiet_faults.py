"""Faults under which the loss still falls, each beside set-ups that look like it and are sound."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import skipscope
from skipscope.diagnosis.collectors.alignment import alignment
from skipscope.diagnosis.collectors.measured_pass import measure
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.remedies import Remedies
from skipscope.diagnosis.rules.data.label_mismatch import moved_apart
from skipscope.diagnosis.rules.network.token_collapse import stalled_post_norm
from skipscope.replay import budget
from skipscope.trials.loss_curve import LossCurve
from skipscope.trials.objective_kind import ObjectiveKind
from skipscope.trials.training_setup import TrainingSetup
from skipscope.watching.run_as_trial import RunAsTrial

WORDS, NEW, WIDTH, END = 40, 4, 32, 0


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def next_token(logits, labels):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def diagnosed(model, inputs, labels, loss=next_token, **options):
    result = skipscope.diagnose(model, inputs, labels=labels, loss=loss, predict=False, **options)
    return [each.code for each in result.findings if each.severity != "note"]


def watched(model, inputs, labels, loss=next_token):
    optimizer = optim.Adam(model.parameters(), 0.01)
    with skipscope.watch() as run:
        for _ in range(3):
            optimizer.zero_grad()
            loss(model(*inputs), labels).backward()
            optimizer.step()
    return [each.code for each in run.findings]


class Attending(nn.Module):
    """It may find the examples by their positions, or by their end tokens."""

    def __init__(self, separate_by=None, dropout=0.0):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(WORDS, WIDTH), nn.Embedding(WORDS, WIDTH)
        self.mix, self.head = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WORDS)
        self.separate_by, self.dropout = separate_by, dropout

    def forward(self, tokens, positions):
        x = self.tokens(tokens) + self.positions(positions)
        mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril()
        if self.separate_by:
            example = (positions == 0 if self.separate_by == "positions" else tokens == END).cumsum(1)
            mask = mask & (example[:, :, None] == example[:, None])
        x = x + F.scaled_dot_product_attention(*self.mix(x).chunk(3, -1), mask)
        return self.head(F.dropout(x, self.dropout)[:, :])


def packed(rows=4, lengths=(5, 7, 4, 8), has_ends=True):
    positions = torch.cat([torch.arange(each) for each in lengths]).repeat(rows, 1)
    tokens = torch.randint(1, WORDS, positions.shape)
    return tokens.masked_fill(positions.roll(-1, 1) == 0, END) if has_ends else tokens, positions


@pytest.mark.parametrize(
    ("model", "data", "is_fault"),
    [
        ({}, {}, True),
        ({"dropout": 0.1}, {"has_ends": False}, True),
        ({}, {"lengths": (6, 6, 6)}, True),
        ({"separate_by": "positions", "dropout": 0.1}, {}, False),
        ({"separate_by": "ends"}, {}, False),
        ({}, {"lengths": (24,)}, False),
        ({}, {"lengths": (6, 6, 6), "has_ends": False}, False),  # the columns of an image
    ],
)
def test_packed_examples_must_not_read_each_other(model, data, is_fault):
    inputs = packed(**data)
    assert ("batch_mixing" in diagnosed(Attending(**model), inputs, inputs[0].clone())) == is_fault


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("separate_by", [None, "positions"])
def test_packed_examples_are_probed_with_and_without_a_replica(rows, separate_by):
    inputs = packed(rows)
    codes = watched(Attending(separate_by, dropout=0.1), inputs, inputs[0].clone())
    assert ("batch_mixing" in codes) == (separate_by is None)


def extended(new_rows, frozen="head", is_tied=False):
    layers = {"tokens": nn.Embedding(WORDS + NEW, WIDTH), "adapter": nn.Linear(WIDTH, WIDTH)}
    model = nn.Sequential()
    for name, layer in (layers | {"head": nn.Linear(WIDTH, WORDS + NEW, bias=False)}).items():
        model.add_module(name, layer)
    if is_tied:
        model.head.weight = model.tokens.weight
    table = getattr(model, frozen or "head").weight
    with torch.no_grad():
        table.normal_(0, 0.2)
        table[WORDS:] = NEW_ROWS[new_rows](table)
    table.requires_grad_(not frozen)
    return model


NEW_ROWS = {
    "mean": lambda table: table[:WORDS].mean(0),
    "zero": lambda table: 0,
    "fresh": lambda table: 0.02 * torch.randn(NEW, WIDTH),
    "ordinary": lambda table: table[WORDS:],
    "small but related": lambda table: 0.05 * (1 + 0.3 * torch.randn(NEW, WIDTH)),
}


def answers(new=NEW, is_last=False):
    tokens = torch.randint(1, WORDS, (32, 6))
    if new:
        tokens[:, 3] = WORDS + tokens[:, 2] % new
    tokens[:, 4] = END if is_last else tokens[:, 4]
    return tokens


@pytest.mark.parametrize(
    ("model", "data", "is_fault"),
    [
        (["mean"], {}, True),
        (["mean", "head", True], {"new": 1}, True),
        (["zero"], {}, True),
        (["fresh"], {}, True),
        (["mean", "tokens"], {}, True),
        (["mean", "tokens"], {"is_last": True}, False),
        (["fresh", "tokens"], {}, False),
        (["ordinary"], {}, False),
        (["small but related"], {}, False),
        (["zero"], {"new": 0}, False),  # the vocabulary is only padded
        (["mean", None], {}, False),
    ],
)
def test_new_tokens_need_rows_that_are_trained(model, data, is_fault):
    tokens = answers(**data)
    assert ("not_updated" in diagnosed(extended(*model), tokens, tokens.clone())) == is_fault


@pytest.mark.parametrize("new_rows", ["mean", "ordinary"])
def test_the_rows_of_a_model_that_is_too_large_to_copy_are_read_in_place(new_rows, monkeypatch):
    monkeypatch.setattr(budget, "WEIGHTS", 0)
    monkeypatch.setattr("skipscope.replay.copies._CORNER", (8, 8))
    tokens = answers()
    assert ("not_updated" in watched(extended(new_rows), [tokens], tokens.clone())) == (new_rows == "mean")


def scenes(count=32, axes=2):
    fields = F.interpolate(
        torch.randn(count, 1, *[5] * axes), 24, mode="bilinear" if axes == 2 else "trilinear"
    )
    return (fields > 0) + 0.2 * torch.randn_like(fields), fields > 0


def each_by(move):
    return lambda batch: torch.stack([move(each, *torch.randint(8, (2,)).tolist()) for each in batch])


flipped = each_by(lambda each, draw, _: each.flip(-1) if draw % 2 else each)
turned = each_by(lambda each, draw, _: each.rot90(draw, (-2, -1)))
cropped = each_by(lambda each, top, left: each[..., top : top + 17, left : left + 17])


@pytest.mark.parametrize(
    ("make", "is_fault"),
    [
        (lambda x, y: (flipped(x), flipped(y).float()), True),
        (lambda x, y: (turned(x), y[:, 0].long()), True),
        (lambda x, y: (cropped(x), cropped(y).float()), True),
        (lambda x, y: (F.avg_pool2d(flipped(x), 2), flipped(x)), True),
        (lambda x, y: (turned(x).movedim(1, -1), y.float().movedim(1, -1)), True),
        (lambda *_: tuple(map(flipped, scenes(16, axes=3))), True),
        (lambda x, y: turned(torch.cat([x, y], 1)).chunk(2, 1), False),
        (lambda x, y: (x, y.flip(-1).float()), False),
        (lambda x, y: (x + 5 * torch.randn_like(x), y.float()), False),
        (lambda x, y: (x, scenes()[1].float()), False),
        (lambda x, y: (x, torch.zeros_like(x)), False),
        (lambda x, y: (cropped(x), cropped(x)), False),  # the next frame
        (lambda x, y: ((turned(x), torch.randn(len(x), 2)), y.float()), False),  # it is told how to turn
    ],
)
def test_a_dense_target_must_lie_where_its_image_does(make, is_fault):
    inputs, targets = make(*scenes())
    found = alignment(TrainingSetup.of(nn.Identity(), inputs, labels=targets, loss=F.mse_loss))
    assert bool(found and moved_apart(found)) == is_fault


@pytest.mark.parametrize(
    ("last", "cut", "is_fault"), [(nn.Tanh(), 1.3, True), (nn.Tanh(), 0, False), (nn.Identity(), 1.3, False)]
)
def test_a_tanh_before_two_classes_counts_if_one_is_rare(last, cut, is_fault):
    inputs, model = torch.randn(128, 4), nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2), last)
    optimizer = optim.Adam(model.parameters(), 0.02)
    codes = diagnosed(model, inputs, (inputs[:, 0] > cut).long(), F.cross_entropy, optimizer=optimizer)
    assert codes == ["loss_mismatch"] * is_fault


class Encoder(nn.Module):
    """Its weights have the heavy tails that long training leaves."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(64, 2, 64, 0.0, batch_first=True, norm_first=True)
        self.body, self.head = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), nn.Linear(64, 2)
        for weight in (each for each in self.body.parameters() if each.ndim > 1):
            weight.data = 0.05 * torch.randn_like(weight) * torch.randn_like(weight)

    def forward(self, x):
        return self.head(self.body(x).mean(1))


@pytest.mark.parametrize(
    ("body", "head", "noise", "is_fault"),
    [(1e-3, 1e-3, 0.7, True), (5e-5, 1e-2, 0.7, False), (1e-3, 1e-3, 0, False)],
)
def test_trained_weights_need_small_steps_unless_the_run_clearly_learns(body, head, noise, is_fault):
    model, labels = Encoder(), torch.randint(2, (36, 32))
    shown = torch.where(torch.rand(36, 32) < noise / 2, 1 - labels, labels)
    inputs = torch.randn(36, 32, 2, 64) + shown[..., None, None] - 0.5
    groups = {"params": model.body.parameters(), "lr": body}, {"params": model.head.parameters(), "lr": head}
    optimizer = optim.Adam(groups)
    with skipscope.watch() as run:
        for x, y in zip(inputs, labels, strict=True):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    assert any("already trained" in each.message for each in run.findings) == is_fault


@pytest.mark.parametrize(("losses", "lags"), [((1.0, 0.9), True), ((1.0, 0.6), False), ((0.9, 0.9), False)])
def test_a_slow_start_stands_while_the_run_falls_towards_what_new_weights_reached(losses, lags):
    losses = torch.linspace(*losses, 144).tolist()
    trial = RunAsTrial(
        [], losses, [()] * 144, True, True, False, next(iter(ObjectiveKind)), with_new_weights=0.2
    )
    trial.curve = LossCurve(1.0, losses, [1.0] * 144)
    assert trial._lags_behind_new_weights == lags


@pytest.mark.parametrize(("norm_first", "new_weights"), [(False, True), (True, True), (False, False)])
def test_a_stall_is_put_down_to_post_norm_only_if_new_weights_cure_it(norm_first, new_weights):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, 0.0, batch_first=True, norm_first=norm_first)
    blocks = nn.TransformerEncoder(layer, 8, enable_nested_tensor=False)
    for weight in (each for each in blocks.parameters() if each.ndim > 1):
        nn.init.xavier_uniform_(weight)
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), blocks, nn.Linear(WIDTH, WORDS))
    network = measure(TrainingSetup.of(model, answers(new=0)))[Network]
    result = SimpleNamespace(trial=SimpleNamespace(new_weights=new_weights))
    fault = stalled_post_norm(network, Remedies(cure=result), result)
    assert bool(fault) == (new_weights and not norm_first)
