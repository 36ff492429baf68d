"""Set-ups with a training loop of their own."""

import copy
import itertools

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import clip_grad_norm_
from torch.optim import AdamW, lr_scheduler
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from benchmarks.pairs.everyday.common import (
    classification,
    detection,
    generation,
    regression,
    word_loss,
)
from benchmarks.pairs.everyday.loops import backward, every, update, validate
from benchmarks.pairs.networks import mlp
from benchmarks.pairs.registry import case
from benchmarks.pairs.unseen.common import (
    adam,
    beat_net,
    clouds,
    concrete,
    fabric_net,
    fabrics,
    game_net,
    games,
    genres,
    heartbeats,
    point_net,
    road_net,
    roads,
    sgd,
    spectra,
    tank_net,
    tanks,
    ticket_net,
    tickets,
    wines,
)


@case("stale_gradients")
def zero_grad_named_but_not_called(fixed):
    """The loop has `optimizer.zero_grad` without brackets."""

    def step(model, optimizer, batch):
        clear = optimizer.zero_grad
        if fixed:
            clear()
        loss = backward(model, batch, F.mse_loss)
        optimizer.step()
        average.update_parameters(model)
        return loss

    model = tank_net(cell=nn.RNN)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    return regression(tanks(), model, sgd(model, 0.02), 150, size=32, step=step)


@case("stale_gradients")
def scaler_update_taken_to_clear(fixed):
    """A loop with a `GradScaler` relies on its `update` to clear the gradients."""

    def step(model, optimizer, batch):
        loss = F.cross_entropy(model(batch[0]), batch[1])
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if fixed:
            optimizer.zero_grad()
        return loss

    model, scaler = beat_net(), torch.amp.GradScaler("cpu", init_scale=1.0)
    return classification(heartbeats(), model, sgd(model), 200, size=32, step=step)


@case("stale_gradients")
def average_cleared_in_place_of_model(fixed):
    """The gradients of the averaged copy are cleared, and not those of the model."""

    def step(model, optimizer, batch):
        (model if fixed else average).zero_grad()
        loss = backward(model, batch)
        optimizer.step()
        with torch.no_grad():
            for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
                slow.lerp_(fast, 0.05)
        return loss

    model = fabric_net()
    average = copy.deepcopy(model)
    return classification(fabrics(), model, sgd(model), 160, size=32, step=step)


@case("stale_gradients")
def cleared_only_when_logging(fixed):
    """The call that clears the gradients has slipped into the block that validates now and then."""

    def step(model, optimizer, batch):
        loss = backward(model.train(), batch, word_loss)
        optimizer.step()
        if logs := logging_due():
            validate(model.eval(), [(x[:64], y[:64])], word_loss)
        if fixed or logs:
            optimizer.zero_grad()
        return loss

    (x, y), model, logging_due = games(), game_net(), every(100)
    return generation((x[64:], y[64:]), model, sgd(model, 0.3), 150, size=32, step=step)


@case("stale_gradients")
def body_optimizer_left_out_of_clearing(fixed):
    """The body gets an optimiser of its own, and the loop still clears only the head's."""

    def step(model, optimizer, batch):
        for each in (optimizer, body_optimizer) if fixed else (optimizer,):
            each.zero_grad()
        loss = backward(model, batch, F.mse_loss)
        body_optimizer.step()
        optimizer.step()
        return loss

    model = mlp(6, 32, 32, 1)
    body_optimizer = sgd(model[:-1])
    return regression(concrete(), model, adam(model[-1]), 250, size=32, step=step)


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


@case("lr_too_low")
def milestones_in_epochs_counted_in_batches(fixed):
    """Milestones at the third and fourth epochs are passed after as many batches."""

    def step(model, optimizer, batch):
        loss = update(model, optimizer, batch)
        if epoch_ends() or not fixed:
            schedule.step()
        return loss

    model, epoch_ends = fabric_net(), every(40)
    optimizer = sgd(model, nesterov=True)
    schedule = lr_scheduler.MultiStepLR(optimizer, [3, 4])
    return classification(fabrics(), model, optimizer, 200, size=32, step=step)


@case("lr_too_low")
def linear_decay_over_number_of_epochs(fixed):
    """A linear decay to zero is given the number of epochs for the number of steps."""

    def step(model, optimizer, batch):
        loss = backward(model, batch)
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        model.zero_grad()
        return loss

    model = ticket_net()
    optimizer = AdamW(model.parameters(), 1e-2)
    schedule = lr_scheduler.PolynomialLR(optimizer, 160 if fixed else 4)
    return classification(tickets(), model, optimizer, 160, size=32, step=step)


@case("lr_too_low")
def own_decay_compounds(fixed):
    """A hand-written decay multiplies the current rate, and not the initial one, by its factor."""

    def step(model, optimizer, batch):
        factor = 0.99 ** next(count)
        for group in optimizer.param_groups:
            group["lr"] = (5e-3 if fixed else group["lr"]) * factor
        return update(model, optimizer, batch, F.binary_cross_entropy_with_logits)

    model, count = mlp(12, 32, 5), itertools.count()
    return detection(genres(), model, adam(model), 200, step=step)


@case("lr_too_low")
def warm_up_stepped_once_an_epoch(fixed):
    """A warm-up that is counted in batches is stepped only after each epoch."""

    def step(model, optimizer, batch):
        loss = update(model, optimizer, batch)
        if epoch_ends() or fixed:
            schedule.step()
        return loss

    model, epoch_ends = beat_net(), every(80)
    optimizer = sgd(model, 0.03)
    schedule = lr_scheduler.LinearLR(optimizer, 1e-4, total_iters=100)
    return classification(heartbeats(), model, optimizer, 240, size=16, step=step)


@case("eval_mismatch")
def baseline_score_leaves_eval_mode(fixed):
    """The untrained model is scored first, and is then trained in eval mode with idle batch norms."""

    def step(model, optimizer, batch):
        if next(count) == 0:
            validate(model.eval(), [batch])
            model.train(fixed)
        return update(model, optimizer, batch)

    layers = [m for a in (1, *[12] * 6) for m in (nn.Conv1d(a, 12, 3), nn.BatchNorm1d(12), nn.ReLU())]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(12, 4))
    count = itertools.count()
    return classification(heartbeats(), model, sgd(model, 0.02), 120, size=32, step=step)


@case("eval_mismatch")
def validation_class_by_class_in_train_mode(fixed):
    """Each class is validated under `no_grad` alone, which overwrites the running statistics."""

    def step(model, optimizer, batch):
        loss = update(model.train(), optimizer, batch)
        if epoch_ends():
            if fixed:
                model.eval()
            validate(model, [(x[rows], y[rows]) for rows in y[:384].argsort().split(4)])
        return loss

    (x, y), epoch_ends = wines(), every(56)
    layers = [m for a in (11, 24, 24) for m in (nn.Linear(a, 24), nn.ReLU(), nn.BatchNorm1d(24))]
    model = nn.Sequential(*layers, nn.Linear(24, 6))
    return classification((x[384:], y[384:]), model, adam(model), 112, size=32, step=step, mark=0.93)


@case("lr_too_high")
def accumulated_losses_not_averaged(fixed):
    """The losses of eight small batches are accumulated without being divided by eight."""

    def step(model, optimizer, batch):
        loss = F.mse_loss(model(batch[0]), batch[1])
        (loss / 8 if fixed else loss).backward()
        if due():
            optimizer.step()
            optimizer.zero_grad()
        return loss

    model, due = mlp(6, 64, 1), every(8)
    return regression(concrete(), model, sgd(model, 0.1, 0.5), 640, size=16, step=step)


@case("target_scale")
def raw_levels_inside_clipped_loop(fixed):
    """A sound loop clips and validates, on levels in the hundreds."""

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        loss = backward(model.train(), batch, F.huber_loss)
        clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        if epoch_ends():
            schedule.step(validate(model.eval(), [(x[:128], y[:128])], F.huber_loss))
        return loss

    (x, y), model, epoch_ends = tanks(), tank_net(), every(36)
    y, optimizer = y if fixed else 740 + 90 * y, adam(model, 1e-2)
    schedule = lr_scheduler.ReduceLROnPlateau(optimizer)
    return regression((x[128:], y[128:]), model, optimizer, 108, F.huber_loss, size=32, step=step)


@case("loss_mismatch")
def raw_logits_inside_adversarial_loop(fixed):
    """A sound loop adds the gradients of clean and of perturbed inputs, with `nll_loss` on logits."""

    def step(model, optimizer, batch):
        x, y = batch[0].clone().requires_grad_(), batch[1]
        optimizer.zero_grad()
        loss = backward(model, (x, y), F.nll_loss)
        backward(model, (x.detach() + 0.05 * x.grad.sign(), y), F.nll_loss)
        optimizer.step()
        return loss

    model = mlp(11, 48, 48, 6).append(nn.LogSoftmax(1) if fixed else nn.Identity())
    return classification(wines(), model, adam(model), 120, F.nll_loss, step=step)


@case("batch_mixing")
def time_first_lstm_inside_scaled_loop(fixed):
    """A sound loop scales and accumulates, for an LSTM that takes the batch for time."""

    def step(model, optimizer, batch):
        loss = F.mse_loss(model(batch[0]), batch[1])
        scaler.scale(loss / 2).backward()
        if due():
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return loss

    model, scaler, due = tank_net(cell=nn.LSTM), torch.amp.GradScaler("cpu"), every(2)
    model.rnn.batch_first = fixed
    return regression(tanks(), model, adam(model, 1e-2), 160, size=16, step=step)
