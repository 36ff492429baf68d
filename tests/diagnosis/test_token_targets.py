"""A language model's targets must be the next tokens, and must hold the end of the text."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import skipscope

END, PAD, WORDS = 0, 1, 40


def next_token(logits, labels):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def bigram():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(WORDS, 32), nn.Linear(32, WORDS))


def found(batches, loss=next_token, model=None):
    """By `diagnose`, which must agree with `watch`."""
    model = model or bigram()
    loader = torch.utils.data.DataLoader(batches, None)
    codes = [each.code for each in skipscope.diagnose(model, loader, loss=loss, predict=False).findings]
    optimizer = optim.Adam(model.parameters(), 0.03)
    with skipscope.watch() as run:
        for tokens, labels in batches * 4:
            optimizer.zero_grad()
            loss(model(tokens), labels).backward()
            optimizer.step()
    assert [each.code for each in run.findings] == codes
    return codes


def padded(end=(END,), pad=PAD, prompt=0, width=None, answer=None):
    batches = []
    for first in range(2, 30, 7):
        rows = [[*range(each, each + (answer or 5 + each % 4)), *end] for each in range(first, first + 4)] * 2
        longest = width or max(map(len, rows))
        tokens = torch.tensor([each + [pad] * (longest - len(each)) for each in rows])
        labels = tokens.masked_fill(tokens == pad, -100)
        labels[:, :prompt] = -100
        batches.append((tokens, labels))
    return batches


@pytest.mark.parametrize(
    ("batches", "is_fault"),
    [
        (padded(pad=END), True),
        (padded(pad=END, prompt=2, width=12), True),
        (padded(), False),
        (padded(prompt=2, width=12), False),
        (padded(end=()), False),
        (padded(end=(), width=12), False),
        (padded(end=(), prompt=4, answer=5, width=12), False),
    ],
)
def test_the_end_token_must_be_a_target(batches, is_fault):
    assert found(batches) == ["never_a_target"] * is_fault


def test_the_end_token_may_be_masked_by_the_loss_itself():
    def loss(logits, labels):
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), ignore_index=END)

    assert found([(tokens, tokens.clone()) for tokens, _ in padded(pad=END)], loss) == ["never_a_target"]


def counting(shift):
    text = (torch.arange(64)[:, None] + torch.arange(12 + shift)) % WORDS
    return [(each[:, :12], each[:, shift:]) for each in text.split(16)]


@pytest.mark.parametrize(("shift", "codes"), [(0, []), (1, ["label_offset"]), (2, ["label_offset"])])
def test_the_labels_are_shifted_once(shift, codes):
    assert found(counting(shift)) == codes


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.far, self.near = (
            nn.Embedding(WORDS, 32),
            nn.Linear(32, WORDS),
            nn.Linear(32, WORDS),
        )

    def forward(self, tokens):
        features = self.embedding(tokens)
        return self.far(features), self.near(features)


def test_a_second_head_may_predict_a_later_token():
    def loss(logits, labels):
        return next_token(logits[0][:, :-1], labels[:, 1:]) + next_token(logits[1], labels)

    assert found(counting(0), loss, TwoHeads()) == []


class AfterPrompt(nn.Sequential):
    def forward(self, tokens):
        return super().forward(tokens)[:, 2:]


def test_a_model_may_drop_its_first_positions():
    def loss(logits, labels):
        return next_token(logits, labels[:, 2:])

    assert found(counting(0), loss, AfterPrompt(*bigram())) == []
