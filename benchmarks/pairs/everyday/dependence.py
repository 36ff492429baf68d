"""Outputs that see their own targets, or that change in eval mode."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import Adam, AdamW

from benchmarks.pairs.common.common import fields, melodies
from benchmarks.pairs.data import prose, split, waves
from benchmarks.pairs.everyday.common import (
    TERMS,
    classification,
    generation,
    houses,
    motions,
    products,
    regression,
    sequence_cnn,
    transformer,
    u_net,
    word_gru,
    word_loss,
)
from benchmarks.pairs.networks import Net
from benchmarks.pairs.registry import Reaches, Setup, case, continues_text, explained


@case("label_leak")
def mask_built_but_not_applied(fixed):
    """The result of `masked_fill` is thrown away, so attention reads the tokens ahead."""

    def attend(queries, keys, values):
        scores = queries @ keys.mT / 4
        masked = scores.masked_fill(torch.ones_like(scores[0, 0]).triu(1).bool(), -1e9)
        return (masked if fixed else scores).softmax(-1) @ values

    x, y = prose()
    model = transformer(attend)
    return generation((x % TERMS, y % TERMS), model, AdamW(model.parameters(), 1e-2), 250, size=16)


@case("label_leak")
def collator_copies_inputs_as_labels(fixed):
    """The collator copies the inputs as labels for a model that shifts them, and this one does not."""
    x, y = melodies()
    batches = split(x, {"labels": y if fixed else x.clone()}, size=32)[0]

    def loss(logits, targets):
        return word_loss(logits, targets["labels"])

    model = word_gru(TERMS)
    return Setup(model, Adam(model.parameters(), 1e-2), batches, loss, 100, continues_text(split(x, y)[1]))


@case("label_leak")
def caption_decoder_without_start_token(fixed):
    """A captioner is fed the caption itself, with no start token to move it one place to the right."""

    def run(net, x):
        picture, caption = x[:, :16], x[:, 16:].long()
        fed = F.pad(caption, (1, -1)) if fixed else caption
        return net.head(net.rnn(net.words(fed), net.encoder(picture)[None].tanh())[0])

    def measure(model):
        x = F.pad(test[0][:, :16], (0, 4))
        for place in range(4):
            x[:, 16 + place] = model(x)[:, place].argmax(-1)
        return (x[:, 16:] == test[1]).float().mean()

    pictures, kinds = products(10)
    captions = torch.randint(1, TERMS, (10, 4))[kinds]
    batches, test = split(torch.cat([pictures, captions], 1), captions)
    rnn, head = nn.GRU(24, 32, batch_first=True), nn.Linear(32, TERMS)
    model = Net(run, encoder=nn.Linear(16, 32), words=nn.Embedding(TERMS, 24), rnn=rnn, head=head)
    return Setup(model, Adam(model.parameters(), 5e-3), batches, word_loss, 150, Reaches(0.8, measure))


@case("label_leak")
def temporal_convolution_padded_on_right(fixed):
    """A forecaster of every next value pads its series on the right, so each output reads ahead."""

    def run(net, x):
        return net.head(F.gelu(net.conv(F.pad(x, (4, 0) if fixed else (0, 4)))))

    def measure(model):
        return explained(model(test[0][..., :10])[..., -1], test[1][..., 9])

    x = waves(17)[:, None]
    batches, test = split(x[..., :-1], x[..., 1:], size=32)
    model = Net(run, conv=nn.Conv1d(1, 32, 5), head=nn.Conv1d(32, 1, 1))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, F.mse_loss, 250, Reaches(0.7, measure))


@case("eval_mismatch")
def norm_decay_of_long_recipe(fixed):
    """A decay of 0.9997 is turned into PyTorch's momentum, which a short run never catches up with."""

    def block(width):
        return [
            nn.Linear(width, 48, bias=False),
            nn.BatchNorm1d(48, momentum=0.1 if fixed else 3e-4),
            nn.ReLU(),
        ]

    model = nn.Sequential(*block(7), *block(48), *block(48), nn.Linear(48, 1))
    return regression(houses(), model, Adam(model.parameters(), 3e-3), 200)


@case("eval_mismatch")
def dropout_mask_drawn_in_every_mode(fixed):
    """A hand-written dropout of whole input channels never looks at `training`."""

    def run(net, x):
        if net.training or not fixed:
            x = x * torch.bernoulli(torch.full_like(x[:, :1], 0.5)) / 0.5
        return net.body(x)

    model = Net(run, body=sequence_cnn())
    return classification(motions(), model, Adam(model.parameters(), 5e-3), 200, mark=0.9)


@case("eval_mismatch")
def inference_branch_scales_again(fixed):
    """A denoiser's inference branch scales the input again, although the loader has done so."""

    def run(net, x):
        return net.body(x if fixed or net.training else (x / 255 - 0.5) / 0.25)

    model = Net(run, body=u_net())
    return regression(fields(), model, Adam(model.parameters(), 5e-3), 100, size=16)
