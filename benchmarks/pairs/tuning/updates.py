"""Weights that the optimiser or the gradient does not reach."""

import torch
from torch import nn
from torch.distributions import Categorical
from torch.nn import functional as F
from torch.optim import Adam, AdamW, RMSprop

from benchmarks.pairs.data import (
    bandit,
    digit_properties,
    digits,
    prose,
    split,
    squares,
    waves,
)
from benchmarks.pairs.networks import (
    Net,
    NetWithLoss,
    dice,
    language_model,
    letter_loss,
    mlp,
    segmenter,
)
from benchmarks.pairs.registry import (
    Setup,
    accuracy,
    case,
    continues_text,
    f_score,
    first,
    r_squared,
    trains,
)


@case("not_updated")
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


@case("not_updated")
def head_replaced_after_optimizer(fixed):
    """A trained, frozen backbone gets its new multi-label head after the optimiser was built."""
    x, y = digits(64)
    model = mlp(64, 128, 128, 10)
    trains(Setup(model, Adam(model.parameters(), 3e-3), split(x, y)[0], F.cross_entropy, 100, bool))
    model.zero_grad()
    model[:-1].requires_grad_(False)
    early = AdamW(model.parameters(), 1e-2)
    model[-1] = nn.Linear(128, 4)
    optimizer = AdamW(model[-1].parameters(), 1e-2) if fixed else early
    batches, test = split(x, digit_properties(y))
    return Setup(model, optimizer, batches, nn.BCEWithLogitsLoss(), 200, f_score(test))


@case("not_updated")
def parameter_generator_used_twice(fixed):
    """The group without weight decay uses up the generator, so the group of matrices is empty."""
    batches, test = split(*prose(), size=32)
    model = NetWithLoss(lambda net, x: net.body(x), letter_loss, body=language_model(1))
    parameters = list(model.parameters()) if fixed else model.parameters()
    groups = [
        {"params": [p for p in parameters if p.ndim < 2], "weight_decay": 0.0},
        {"params": [p for p in parameters if p.ndim >= 2], "weight_decay": 0.1},
    ]
    optimizer = AdamW(groups, 5e-3, betas=(0.9, 0.95))
    return Setup(model, optimizer, batches, None, 150, continues_text(test, pick=first))


@case("not_updated")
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


@case("stuck")
def dice_of_thresholded_mask(fixed):
    """The Dice loss thresholds the prediction, and `requires_grad_` silences the error that follows."""

    def loss(logits, masks):
        if fixed:
            return 1 - dice(logits.sigmoid(), masks)
        return (1 - dice((logits.sigmoid() > 0.5).float(), masks)).requires_grad_()

    batches, test = split(*squares(), size=32)
    model = segmenter()
    return Setup(model, Adam(model.parameters(), 5e-3), batches, loss, 150, f_score(test))


@case("stuck")
def branch_read_through_data(fixed):
    """The recurrent branch of a forecaster is joined to the other branch through `.data`."""

    def run(net, x):
        state = net.rnn(x[:, :10, None])[1][0][-1]
        return net.head(torch.cat([state if fixed else state.data, net.static(x[:, 10:]).relu()], 1))

    series, static = waves(11), torch.randn(1920, 3)
    batches, test = split(torch.cat([series[:, :10], static], 1), series[:, 10:] + 0.3 * static[:, :1])
    rnn = nn.LSTM(1, 24, batch_first=True)
    model = Net(run, rnn=rnn, static=nn.Linear(3, 8), head=nn.Linear(32, 1))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, nn.MSELoss(), 250, r_squared(test))


@case("stuck")
def rounding_without_straight_through(fixed):
    """An autoencoder rounds its code, and the gradient of rounding is zero."""

    def run(net, x):
        code = 4 * net.encoder(x).tanh()
        return net.decoder(code + (code.round() - code).detach() if fixed else code.round())

    x = digits(64)[0]
    batches, test = split(x, x)
    model = Net(run, encoder=mlp(64, 64, 8), decoder=mlp(8, 64, 64))
    return Setup(model, Adam(model.parameters(), 3e-3), batches, F.mse_loss, 400, r_squared(test, 0.5))


@case("stuck")
def log_probabilities_copied_to_new_tensor(fixed):
    """An actor-critic loss gathers log-probabilities with `torch.tensor`, so only the critic learns."""

    def run(net, x):
        h = net.body(x)
        return net.actor(h), net.critic(h)[:, 0]

    def loss(output, best):
        logits, values = output
        policy = Categorical(logits=logits)
        actions = policy.sample()
        rewards, chosen = (actions == best).float(), policy.log_prob(actions)
        chosen = chosen if fixed else torch.tensor(chosen.tolist())
        return -(chosen * (rewards - values.detach())).mean() + 0.5 * F.mse_loss(values, rewards)

    batches, test = split(*bandit())
    body = nn.Sequential(nn.Linear(6, 64), nn.Tanh())
    model = Net(run, body=body, actor=nn.Linear(64, 4), critic=nn.Linear(64, 1))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, loss, 300, accuracy(test, pick=first))
