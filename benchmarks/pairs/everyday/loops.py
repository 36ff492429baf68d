"""Set-ups with a training loop of their own."""

import itertools

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import SGD, Adam, AdamW, lr_scheduler
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from benchmarks.pairs.common.common import factors, melodies, mixture
from benchmarks.pairs.data import digits
from benchmarks.pairs.everyday.common import (
    COUNT,
    TERMS,
    causal,
    classification,
    demand,
    detection,
    generation,
    houses,
    image_net,
    lesions,
    motions,
    products,
    regression,
    sequence_cnn,
    sequence_lstm,
    spirals,
    transformer,
    u_net,
    word_gru,
    word_loss,
)
from benchmarks.pairs.networks import dice, mlp
from benchmarks.pairs.rare.common import arm, rings
from benchmarks.pairs.registry import case
from benchmarks.pairs.varied.common import review_net, reviews


def every(period):
    """A function that is true on each call whose number is a multiple of the period."""
    count = itertools.count(1)
    return lambda: next(count) % period == 0


def backward(model, batch, loss=F.cross_entropy):
    value = loss(model(batch[0]), batch[1])
    value.backward()
    return value


def update(model, optimizer, batch, loss=F.cross_entropy):
    optimizer.zero_grad()
    value = backward(model, batch, loss)
    optimizer.step()
    return value


@torch.no_grad()
def validate(model, batches, loss=F.cross_entropy):
    return sum(loss(model(x), y) for x, y in batches) / len(batches)


@case("stale_gradients")
def mixed_precision_loop_never_clears(fixed):
    """A loop is rewritten for autocast, and loses the line that cleared the gradients."""

    def step(model, optimizer, batch):
        if fixed:
            model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            outputs = model(batch[0])
        loss = F.mse_loss(outputs.float(), batch[1])
        loss.backward()
        optimizer.step()
        return loss

    model = mlp(7, 48, 32, 1)
    return regression(houses(), model, SGD(model.parameters(), 0.02, 0.9), 200, step=step)


@case("stale_gradients")
def only_head_gradients_reset(fixed):
    """Gradients are set to None by hand, but only those of the head that was once trained alone."""

    def step(model, optimizer, batch):
        for parameter in (model if fixed else model.head).parameters():
            parameter.grad = None
        loss = backward(model, batch)
        optimizer.step()
        return loss

    model = image_net()
    return classification(digits(1, 8, 8), model, SGD(model.parameters(), 0.05, 0.9), 200, size=32, step=step)


@case("stale_gradients")
def decoder_optimizer_never_cleared(fixed):
    """An encoder and a decoder each have an optimiser, and the encoder's is cleared twice."""

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        (second if fixed else optimizer).zero_grad()
        loss = backward(model, batch, F.mse_loss)
        optimizer.step()
        second.step()
        return loss

    x, model = factors(), nn.Sequential(mlp(16, 32, 4), mlp(4, 32, 16))
    second = SGD(model[1].parameters(), 0.05, 0.9)
    return regression((x, x), model, SGD(model[0].parameters(), 0.05, 0.9), 300, step=step)


@case("stale_gradients")
def gradients_cleared_once_an_epoch(fixed):
    """The call that clears the gradients is indented for the loop over epochs."""

    def step(model, optimizer, batch):
        loss = backward(model, batch, F.mse_loss)
        optimizer.step()
        if fixed or epoch_ends():
            optimizer.zero_grad(set_to_none=False)
        return loss

    model, epoch_ends = mlp(3, 48, 48, 2), every(128)
    return regression(arm(), model, SGD(model.parameters(), 0.02, 0.9), 300, size=16, step=step)


@case("stale_gradients")
def accumulation_never_starts_afresh(fixed):
    """Gradients are accumulated over two batches and clipped, and are not cleared after the step."""

    def step(model, optimizer, batch):
        loss = F.cross_entropy(model(batch[0]), batch[1])
        (loss / 2).backward()
        if due():
            clip_grad_value_(model.parameters(), 1.0)
            optimizer.step()
            if fixed:
                optimizer.zero_grad()
        return loss

    model, due = mlp(2, 48, 48, 3), every(2)
    return classification(spirals(), model, SGD(model.parameters(), 0.1, 0.9), 400, size=32, step=step)


@case("not_updated")
def cleared_between_clipping_and_step(fixed):
    """The gradients are cleared after clipping and before the step."""

    def step(model, optimizer, batch):
        loss = backward(model, batch, word_loss)
        clip_grad_norm_(model.parameters(), 1.0)
        for call in (optimizer.step, model.zero_grad) if fixed else (model.zero_grad, optimizer.step):
            call()
        return loss

    model = word_gru(TERMS)
    return generation(melodies(), model, AdamW(model.parameters(), 1e-2), 100, size=32, step=step)


@case("not_updated")
def scheduler_stepped_in_place_of_optimizer(fixed):
    """The schedule's step replaces the optimiser's when a warm-up is added."""

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        loss = backward(model, batch, word_loss)
        if fixed:
            optimizer.step()
        schedule.step()
        return loss

    model = transformer(causal)
    optimizer = AdamW(model.parameters(), 5e-3)
    schedule = lr_scheduler.LambdaLR(optimizer, lambda i: min((i + 1) / 10, (130 - i) / 120))
    return generation(melodies(), model, optimizer, 120, size=32, step=step)


@case("not_updated")
def backward_lost_among_extra_terms(fixed):
    """A loss is put together from two terms in the loop, and `backward` is never called."""

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        logits = model(batch[0])
        loss = F.binary_cross_entropy_with_logits(logits, batch[1]) + 1 - dice(logits.sigmoid(), batch[1])
        if fixed:
            loss.backward()
        optimizer.step()
        return loss

    model = u_net()
    return detection(lesions(), model, Adam(model.parameters(), 5e-3), 100, size=16, step=step)


@case("not_updated")
def step_comes_before_backward(fixed):
    """The loop clears, steps and only then calls `backward`, while it keeps an average of the weights."""

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(batch[0]), batch[1])
        for call in (loss.backward, optimizer.step) if fixed else (optimizer.step, loss.backward):
            call()
        average.update_parameters(model)
        return loss

    model = sequence_cnn()
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.95))
    return classification(motions(), model, Adam(model.parameters(), 3e-3), 120, step=step)


@case("not_updated")
def sparse_optimizer_never_stepped(fixed):
    """Sparse embeddings have an optimiser of their own, which is cleared but never stepped."""

    def step(model, optimizer, batch):
        sparse.zero_grad()
        loss = update(model, optimizer, batch)
        if fixed:
            sparse.step()
        return loss

    x = torch.randint(150, (COUNT, 1))
    model = nn.Sequential(nn.Embedding(150, 12, sparse=True), nn.Flatten(), nn.Linear(12, 5))
    sparse = torch.optim.SparseAdam(model[0].parameters(), 5e-2)
    return classification((x, x[:, 0] % 5), model, Adam(model[2].parameters(), 1e-2), 200, step=step)


@case("not_updated")
def accumulation_test_lacks_brackets(fixed):
    """The test `i + 1 % 4 == 0` is never true, so accumulated gradients are never applied."""

    def step(model, optimizer, batch):
        i, loss = next(count), F.cross_entropy(model(batch[0]), batch[1])
        (loss / 4).backward()
        if ((i + 1) % 4 if fixed else i + 1 % 4) == 0:
            optimizer.step()
            optimizer.zero_grad()
        return loss

    model, count = review_net(), itertools.count()
    return classification(reviews(), model, AdamW(model.parameters(), 5e-3), 320, size=16, step=step)


@case("lr_too_high")
def scaled_gradients_stepped_directly(fixed):
    """The loss is scaled by a `GradScaler`, and the optimiser is stepped without it."""

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(batch[0]), batch[1])
        scaler.scale(loss).backward()
        if fixed:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
        return loss

    model, scaler = mlp(16, 48, 20), torch.amp.GradScaler("cpu")
    return classification(products(), model, SGD(model.parameters(), 0.05, 0.9), 150, step=step)


@case("lr_too_low")
def clipped_before_unscaling(fixed):
    """Gradients are clipped while still scaled, so the scaler then shrinks them to almost nothing."""

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(batch[0]), batch[1])
        scaler.scale(loss).backward()
        if fixed:
            scaler.unscale_(optimizer)
        clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        return loss

    model, scaler = sequence_cnn(), torch.amp.GradScaler("cpu")
    return classification(motions(), model, SGD(model.parameters(), 0.05, 0.9), 120, step=step)


@case("lr_too_low")
def exponential_decay_after_each_batch(fixed):
    """A decay of 0.8 for each epoch is applied after each batch."""

    def step(model, optimizer, batch):
        loss = update(model, optimizer, batch, F.mse_loss)
        if epoch_ends() or not fixed:
            schedule.step()
        return loss

    model, epoch_ends = sequence_lstm(1, 1), every(48)
    optimizer = Adam(model.parameters(), 5e-3)
    schedule = lr_scheduler.ExponentialLR(optimizer, 0.8)
    return regression(demand(), model, optimizer, 192, size=32, step=step)


@case("lr_too_low")
def plateau_schedule_fed_batch_losses(fixed):
    """A plateau schedule is given each batch's noisy loss, and not each epoch's validation loss."""

    def step(model, optimizer, batch):
        loss = update(model.train(), optimizer, batch)
        if not fixed:
            schedule.step(loss.item())
        elif epoch_ends():
            schedule.step(validate(model.eval(), [(x[:128], y[:128])]))
        return loss

    (x, y), model, epoch_ends = rings(), mlp(2, 64, 64, 4), every(60)
    optimizer = Adam(model.parameters(), 5e-3)
    schedule = lr_scheduler.ReduceLROnPlateau(optimizer, patience=2)
    return classification((x[128:], y[128:]), model, optimizer, 360, size=32, step=step)


@case("eval_mismatch")
def train_mode_not_restored_after_validation(fixed):
    """A validation before each epoch leaves the model in eval mode, so its batch norms do nothing."""

    def step(model, optimizer, batch):
        if next(count) % 22 == 0:
            validate(model.eval(), [(x[:128], y[:128])])
            if fixed:
                model.train()
        return update(model, optimizer, batch)

    (x, y), count = mixture(), itertools.count()
    layers = [m for a in (12, *[32] * 5) for m in (nn.Linear(a, 32), nn.BatchNorm1d(32), nn.ReLU())]
    model = nn.Sequential(*layers, nn.Linear(32, 5))
    return classification((x[128:], y[128:]), model, SGD(model.parameters(), 0.02, 0.9), 132, step=step)


@case("eval_mismatch")
def validation_rewrites_running_statistics(fixed):
    """Validation runs in train mode on houses sorted by price, and so overwrites the running statistics."""

    def step(model, optimizer, batch):
        loss = update(model.train(), optimizer, batch, F.mse_loss)
        if epoch_ends():
            validate(
                model.train(not fixed), [(x[i], y[i]) for i in y[:384, 0].argsort().split(16)], F.mse_loss
            )
        return loss

    (x, y), epoch_ends = houses(), every(36)
    layers = [m for a in (7, 32) for m in (nn.Linear(a, 32), nn.BatchNorm1d(32), nn.ReLU())]
    model = nn.Sequential(*layers, nn.Linear(32, 1))
    return regression(
        (x[384:], y[384:]), model, Adam(model.parameters(), 5e-3), 216, size=32, step=step, mark=0.8
    )


@case("loss_broadcast")
def broadcast_inside_micro_batches(fixed):
    """A sound loop splits each batch in two, and its loss meets a column with a vector."""

    def loss(outputs, targets):
        return F.huber_loss(outputs.flatten() if fixed else outputs, targets)

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        halves = zip(batch[0].chunk(2), batch[1].chunk(2), strict=True)
        total = sum(backward(model, half, lambda *pair: loss(*pair) / 2).detach() for half in halves)
        optimizer.step()
        return total

    (x, y), model = houses(), mlp(7, 64, 1)
    return regression((x, y[:, 0]), model, Adam(model.parameters(), 1e-2), 150, loss, step=step)


@case("input_scale")
def raw_readings_inside_closure_loop(fixed):
    """A sound loop steps through a closure under a one-cycle schedule, on readings in the thousands."""

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        loss = optimizer.step(lambda: backward(model, batch))
        schedule.step()
        return loss

    (x, y), model = motions(), sequence_lstm()
    optimizer = AdamW(model.parameters())
    schedule = lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=120)
    return classification((x if fixed else 2048 + 300 * x, y), model, optimizer, 120, step=step)


@case("loss_mismatch")
def double_softmax_inside_mixup_loop(fixed):
    """A sound loop mixes pairs of examples and their losses, for a model that ends in a softmax."""

    def step(model, optimizer, batch):
        (x, y), share, other = batch, 1 - 0.3 * torch.rand(()), torch.randperm(len(batch[0]))
        outputs = model(share * x + (1 - share) * x[other])
        loss = share * F.cross_entropy(outputs, y) + (1 - share) * F.cross_entropy(outputs, y[other])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    model = mlp(64, 64, 10) if fixed else mlp(64, 64, 10).append(nn.Softmax(-1))
    return classification(digits(64), model, SGD(model.parameters(), 0.01, 0.9), 150, step=step)
