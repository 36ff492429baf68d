"""Weights that the optimiser never changes."""

import itertools

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import clip_grad_norm_
from torch.optim import SGD, Adam, AdamW, RMSprop, lr_scheduler

from benchmarks.pairs.data import (
    COUNT,
    LETTERS,
    WORDS,
    articles,
    bandit,
    digit_properties,
    digits,
    melodies,
    prose,
    split,
    squares,
    standard,
    stripes,
    table,
    topics,
)
from benchmarks.pairs.loops import backward, update
from benchmarks.pairs.networks import (
    Net,
    NetWithLoss,
    convolutions,
    dice,
    gated_mlp,
    language_model,
    mlp,
    u_net,
    word_bag,
    word_gru,
    word_loss,
)
from benchmarks.pairs.registry import (
    Setup,
    accuracy,
    case,
    classification,
    continues_text,
    detection,
    f_score,
    first,
    generation,
    pretrained,
    r_squared,
)


@case("not_updated", fitted=True, reported=True)
def optimizer_on_old_model(fixed):
    """The model is built a second time, and the optimiser holds the first one's parameters."""

    def run(net, x):
        return net.head(net.rnn(net.letters(x))[0].mean(1))

    def build():
        rnn = nn.RNN(16, 32, batch_first=True)
        return Net(run, letters=nn.Embedding(len(LETTERS), 16), rnn=rnn, head=nn.Linear(32, 4))

    batches, test = split(*topics())
    old, model = build(), build()
    optimizer = Adam((model if fixed else old).parameters(), 1e-2)
    return Setup(model, optimizer, batches, F.cross_entropy, 80, accuracy(test))


@case("not_updated", fitted=True)
def layers_in_plain_list(fixed):
    """The hidden layers are kept in a Python list, so they are not among the model's parameters."""

    def run(net, x):
        for layer in net.hidden:
            x = F.gelu(layer(x))
        return net.head(x)

    batches, test = split(*digits(64))
    hidden = [nn.Linear(64, 48), nn.Linear(48, 32), nn.Linear(32, 24)]
    model = Net(run, hidden=nn.ModuleList(hidden) if fixed else hidden, head=nn.Linear(24, 10))
    loss = nn.CrossEntropyLoss(label_smoothing=0.1)
    return Setup(model, Adam(model.parameters(), 3e-3), batches, loss, 200, accuracy(test))


@case("not_updated", fitted=True)
def head_replaced_after_optimizer(fixed):
    """A trained, frozen backbone gets its new multi-label head after the optimiser was built."""
    x, y = digits(64)
    model = pretrained(mlp(64, 128, 128, 10), split(x, y)[0], steps=100, lr=3e-3)
    model[:-1].requires_grad_(False)
    early = AdamW(model.parameters(), 1e-2)
    model[-1] = nn.Linear(128, 4)
    optimizer = AdamW(model[-1].parameters(), 1e-2) if fixed else early
    batches, test = split(x, digit_properties(y))
    return Setup(model, optimizer, batches, nn.BCEWithLogitsLoss(), 200, f_score(test))


@case("not_updated", fitted=True)
def parameter_generator_used_twice(fixed):
    """The group without weight decay uses up the generator, so the group of matrices is empty."""
    batches, test = split(*prose(), size=32)
    model = NetWithLoss(lambda net, x: net.body(x), word_loss, body=language_model(1))
    parameters = list(model.parameters()) if fixed else model.parameters()
    groups = [
        {"params": [p for p in parameters if p.ndim < 2], "weight_decay": 0.0},
        {"params": [p for p in parameters if p.ndim >= 2], "weight_decay": 0.1},
    ]
    optimizer = AdamW(groups, 5e-3, betas=(0.9, 0.95))
    return Setup(model, optimizer, batches, None, 150, continues_text(test, pick=first))


@case("not_updated", fitted=True)
def optimizer_on_target_network(fixed):
    """In Q-learning, the optimiser is given the target network in place of the online one."""

    def run(net, x):
        with torch.no_grad():
            future = net.target(x[:, 1]).amax(1)
        return net.online(x[:, 0]), future

    def loss(output, targets):
        values, future = output
        goal = targets["reward"] + 0.9 * future * (1 - targets["done"])
        return F.smooth_l1_loss(values.gather(1, targets["action"][:, None])[:, 0], goal)

    states, best = bandit()
    action = torch.randint_like(best, 4)
    done = (torch.rand(len(best)) < 0.2).float()
    targets = {"action": action, "reward": (action == best).float(), "done": done}
    batches, test = split(torch.stack([states, torch.randn_like(states)], 1), targets)
    model = Net(run, online=mlp(6, 64, 64, 4), target=mlp(6, 64, 64, 4))
    model.target.load_state_dict(model.online.state_dict())
    model.target.requires_grad_(False)
    optimizer = RMSprop((model.online if fixed else model.target).parameters(), 1e-3)
    learned = accuracy((test[0], best[-len(test[0]) :]), 0.7, first)
    return Setup(model, optimizer, batches, loss, 300, learned)


@case("not_updated")
def parameter_cast_after_wrapping(fixed):
    """A table of factors is cast after it is made a parameter, which leaves an ordinary tensor."""

    def run(net, x):
        return (net.users[x[:, 0]] * net.items(x[:, 1])).sum(1)

    x = torch.randint(60, (6528, 2))
    tastes, traits = torch.randn(2, 60, 3)
    batches, test = split(x, standard((tastes[x[:, 0]] * traits[x[:, 1]]).sum(1)), size=256)
    start = 0.3 * torch.randn(60, 8, dtype=torch.float64)
    users = nn.Parameter(start.float()) if fixed else nn.Parameter(start).float()
    model = Net(run, users=users, items=nn.Embedding.from_pretrained(0.3 * torch.randn(60, 8), freeze=False))
    return Setup(model, Adam(model.parameters(), 2e-2), batches, F.mse_loss, 300, r_squared(test))


@case("not_updated")
def adapters_frozen_by_wrong_name(fixed):
    """The name that should spare the adapters matches nothing, and inputs that want a gradient hide it."""

    def run(net, x):
        h = x.detach().requires_grad_()  # as is done for gradient checkpointing
        for layer, adapter in zip(net.base[::2], net.adapters, strict=True):
            output = layer(h) + adapter(h)
            h = output.relu()
        return output

    x, y = digits(8, 8)
    base = pretrained(mlp(64, 64, 10), split(x.flatten(1), y)[0])
    adapters = nn.ModuleList(mlp(64, 16, width, activation=nn.GELU) for width in (64, 10))
    for adapter in adapters:
        nn.init.zeros_(adapter[-1].weight)
    model = Net(run, base=base, adapters=adapters)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = ("adapter" if fixed else "lora") in name
    batches, test = split(x.flip(2).flatten(1), y)
    return Setup(model, AdamW(model.parameters(), 5e-3), batches, F.cross_entropy, 200, accuracy(test))


@case("not_updated")
def head_built_in_forward(fixed):
    """The head is built inside the forward pass, to suit the width that comes, and so is new each time."""

    def run(net, x):
        features = net.body(x).flatten(1)
        return (net.head if fixed else nn.Linear(features.shape[1], 4))(features)

    batches, test = split(*stripes())
    parts = {"head": nn.Linear(128, 4)} if fixed else {}
    model = Net(run, body=convolutions(1, 8).append(nn.MaxPool2d(2)), **parts)
    return Setup(model, SGD(model.parameters(), 0.03, 0.9), batches, F.cross_entropy, 100, accuracy(test))


@case("not_updated")
def unfrozen_after_optimizer(fixed):
    """Blocks are unfrozen for a new task, but the optimiser holds only what was trainable before."""
    x, y = table()
    batches, test = split(x, y)
    model = pretrained(gated_mlp(8, 1), split(x, x[:, 7:])[0], F.mse_loss, 40)
    model[:-1].requires_grad_(False)
    early = [p for p in model.parameters() if p.requires_grad]
    model[1:].requires_grad_(True)
    optimizer = AdamW([p for p in model.parameters() if p.requires_grad] if fixed else early, 5e-3)
    return Setup(model, optimizer, batches, F.mse_loss, 200, r_squared(test, 0.8))


@case("not_updated")
def cleared_between_clipping_and_step(fixed):
    """The gradients are cleared after clipping and before the step."""

    def step(model, optimizer, batch):
        loss = backward(model, batch, word_loss)
        clip_grad_norm_(model.parameters(), 1.0)
        for call in (optimizer.step, model.zero_grad) if fixed else (model.zero_grad, optimizer.step):
            call()
        return loss

    model = word_gru(WORDS)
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

    model = word_gru(WORDS)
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
    return detection(squares(), model, Adam(model.parameters(), 5e-3), 100, size=16, step=step)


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

    model, count = word_bag(), itertools.count()
    return classification(articles(), model, AdamW(model.parameters(), 5e-3), 320, size=16, step=step)
