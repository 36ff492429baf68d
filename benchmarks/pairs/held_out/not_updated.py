"""Weights that the optimiser never changes."""

import itertools

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import clip_grad_norm_
from torch.optim import Adam, AdamW, lr_scheduler

from benchmarks.pairs.held_out.common import (
    WORDS,
    adam,
    beat_net,
    clouds,
    concrete,
    game_net,
    games,
    heartbeats,
    point_net,
    road_net,
    roads,
    spectra,
    tanks,
    ticket_net,
    tickets,
    wines,
)
from benchmarks.pairs.loops import backward
from benchmarks.pairs.networks import Net, mlp, word_loss
from benchmarks.pairs.registry import case, classification, detection, generation, regression


@case("not_updated")
def clearing_follows_backward(fixed):
    """The loop calls `backward`, `zero_grad` and `step` in that order, with tensors zeroed in place."""

    def step(model, optimizer, batch):
        loss = F.binary_cross_entropy_with_logits(model(batch[0]), batch[1])
        if fixed:
            optimizer.zero_grad(set_to_none=False)
        loss.backward()
        if not fixed:
            optimizer.zero_grad(set_to_none=False)
        clip_grad_norm_(model.parameters(), 2.0)
        optimizer.step()
        return loss

    model = road_net()
    return detection(roads(), model, AdamW(model.parameters(), 1e-2), 120, size=16, step=step)


@case("not_updated")
def scaler_unscales_and_never_steps(fixed):
    """A loop unscales, clips and updates its scaler, and has lost `scaler.step`."""

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(batch[0]), batch[1])
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        clip_grad_norm_(model.parameters(), 1.0)
        if fixed:
            scaler.step(optimizer)
        scaler.update()
        return loss

    model, scaler = point_net(), torch.amp.GradScaler("cpu")
    return classification(clouds(), model, adam(model), 120, size=32, step=step)


@case("not_updated")
def accumulation_longer_than_an_epoch(fixed):
    """The step waits for 32 batches of an epoch that has 20, and each epoch starts with no gradients."""

    def step(model, optimizer, batch):
        index = next(indices)
        if index == 0:
            optimizer.zero_grad()
        loss = F.cross_entropy(model(batch[0]), batch[1])
        (loss / period).backward()
        if (index + 1) % period == 0:
            optimizer.step()
            optimizer.zero_grad()
        return loss

    model, indices, period = ticket_net(), itertools.cycle(range(20)), 2 if fixed else 32
    return classification(tickets(), model, adam(model, 1e-2), 200, step=step)


@case("not_updated")
def decoder_stepped_twice(fixed):
    """Of an autoencoder's two optimisers, the decoder's is stepped twice and the encoder's never."""

    def step(model, optimizer, batch):
        model.zero_grad()
        loss = backward(model, batch, F.mse_loss)
        (encoder_optimizer if fixed else optimizer).step()
        optimizer.step()
        return loss

    model = nn.Sequential(mlp(20, 32, 32, 4), nn.Linear(4, 20))
    encoder_optimizer = adam(model[0])
    return regression(spectra(), model, adam(model[1]), 150, step=step, mark=0.85)


@case("not_updated", "stuck")
def backward_on_a_logging_copy(fixed):
    """`backward` is called on a detached copy of the loss, which was made for the log."""

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        loss = word_loss(model(batch[0]), batch[1])
        (loss if fixed else loss.detach().requires_grad_()).backward()
        optimizer.step()
        schedule.step()
        return loss

    model = game_net()
    optimizer = AdamW(model.parameters(), 1e-2)
    schedule = lr_scheduler.CosineAnnealingLR(optimizer, 120)
    return generation(games(), model, optimizer, 120, size=32, step=step)


@case("not_updated")
def kernels_of_text_cnn_in_list(fixed):
    """Convolutions of several widths are kept in a plain list, so only the head is trained."""

    def run(net, x):
        h = F.one_hot(x, WORDS).float().mT
        return net.head(torch.cat([conv(h).relu().amax(-1) for conv in net.convs], 1))

    convs = [nn.Conv1d(WORDS, 6, width) for width in (1, 2, 3)]
    model = Net(run, convs=nn.ModuleList(convs) if fixed else convs, head=nn.Linear(18, 5))
    return classification(tickets(), model, adam(model, 1e-2), 100, size=32)


@case("not_updated")
def trailing_comma_hides_encoder(fixed):
    """A trailing comma makes the encoder a tuple, and indexing it silences the error."""
    encoder = mlp(11, 32, 6)
    model = Net(
        lambda net, x: net.head(net.encoder[0](x)),
        encoder=nn.ModuleList([encoder]) if fixed else (encoder,),
        head=nn.Linear(6, 12),
    )
    return classification(wines(12), model, adam(model, 1e-2), 150)


@case("not_updated")
def optimizer_shared_between_folds(fixed):
    """Each fold of a cross-validation builds a new model, and keeps the first fold's optimiser."""
    folds = [beat_net(), beat_net()]
    return classification(heartbeats(), folds[1], adam(folds[1 if fixed else 0]), 150, size=32)


@case("not_updated")
def misspelt_head_leaves_old_one_frozen(fixed):
    """A network is frozen but for its norm, and the new head goes to `classifier` while `fc` is called."""
    body = nn.Sequential(nn.BatchNorm1d(11), nn.Linear(11, 128), nn.ReLU())
    model = Net(lambda net, x: net.fc(net.body(x)), body=body, fc=nn.Linear(128, 6)).requires_grad_(False)
    body[0].requires_grad_(True)
    setattr(model, "fc" if fixed else "classifier", nn.Linear(128, 6))
    optimizer = Adam([p for p in model.parameters() if p.requires_grad], 1e-2)
    return classification(wines(), model, optimizer, 150)


@case("not_updated")
def optimizer_built_from_last_loop_variable(fixed):
    """The optimiser is given `layer`, which a loop has left at the final norm, in place of the model."""
    model = nn.Sequential(*mlp(11, 48, 32, 6), nn.BatchNorm1d(6))
    layer = model[-1]
    return classification(wines(), model, adam(model if fixed else layer), 120)


@case("not_updated")
def recurrent_layer_built_in_forward(fixed):
    """The recurrent layer is made in `forward`, and so is new and untrained on each call."""

    def run(net, x):
        rnn = net.rnn if fixed else nn.GRU(x.shape[-1], 24, batch_first=True)
        return net.head(rnn(x)[1][0])

    parts = {"rnn": nn.GRU(2, 24, batch_first=True)} if fixed else {}
    model = Net(run, **parts, head=nn.Linear(24, 1))
    return regression(tanks(), model, adam(model, 1e-2), 100, size=32)


@case("not_updated")
def transposed_parameters_become_tensors(fixed):
    """Parameters are transposed after they are wrapped, which leaves tensors that no module lists."""

    def weight(*shape):
        values = 0.3 * torch.randn(shape)
        return nn.Parameter(values.T) if fixed else nn.Parameter(values).T

    def run(net, x):
        return (x @ net.hidden + net.bias).tanh() @ net.output

    model = Net(run, hidden=weight(24, 6), bias=nn.Parameter(torch.zeros(24)), output=weight(1, 24))
    return regression(concrete(), model, adam(model, 1e-2), 150)


@case("not_updated")
def inverted_filter_of_trained_names(fixed):
    """A filter that should leave out the position table keeps nothing else."""
    model = game_net()
    chosen = [p for name, p in model.named_parameters() if name.startswith("turns") != fixed]
    return generation(games(), model, AdamW(chosen, 5e-3), 100, size=32)
