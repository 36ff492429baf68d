"""Steps that are too large."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, NAdam, RMSprop

from benchmarks.pairs.data import LETTERS, bandit, digits, products, prose, rings, split, table, topics
from benchmarks.pairs.networks import Net, convolutions, image_net, language_model, mlp, play, word_loss
from benchmarks.pairs.registry import Setup, accuracy, case, classification, continues_text, r_squared


@case("lr_too_high", "token_collapse", fitted=True, reported=True)
def post_norm_too_deep(fixed):
    """A post-norm transformer with no warm-up is too deep for a rate at which a shallow one learns."""
    batches, test = split(*prose(), size=32)
    model = language_model(2 if fixed else 10)
    return Setup(model, Adam(model.parameters(), 1.5e-2), batches, word_loss, 120, continues_text(test))


@case("lr_too_high", fitted=True, reported=True)
def learning_rate_too_high(fixed):
    """Adam's rate is too high for a plain convolutional text classifier."""

    def run(net, x):
        for i, layer in enumerate(net.layers):
            x = F.relu(layer(x))
            x = F.max_pool1d(x, 2) if i in (0, 1, 5) else x
        return net.head(x.flatten(1))

    x, y = topics()
    batches, test = split(F.one_hot(x, len(LETTERS)).float().mT, y)
    layers = nn.ModuleList(nn.Conv1d(a, 32, 3, padding=1) for a in [len(LETTERS)] + [32] * 5)
    model = Net(run, layers=layers, head=mlp(128, 64, 64, 4))
    optimizer = Adam(model.parameters(), 2e-3 if fixed else 5e-2)
    return Setup(model, optimizer, batches, F.cross_entropy, 350, accuracy(test))


@case("lr_too_high", fitted=True)
def summed_loss_with_rate_for_mean(fixed):
    """The squared error is summed over the batch, and SGD keeps a rate that suits its mean."""
    batches, test = split(*table(), size=128)
    model = mlp(8, 64, 64, 1)
    optimizer = SGD(model.parameters(), 0.03 / 128 if fixed else 0.03, 0.9)
    return Setup(model, optimizer, batches, nn.MSELoss(reduction="sum"), 250, r_squared(test))


@case("lr_too_high", fitted=True)
def rmsprop_with_rate_for_sgd(fixed):
    """A denoising autoencoder moves from SGD to RMSprop, and keeps its rate of 0.1."""
    x = digits(1, 8, 8)[0]
    clean = (x - x.min()) / (x.max() - x.min())
    batches, test = split(x + 0.3 * torch.randn_like(x), clean, size=32)
    down = [*convolutions(1, 16), nn.Conv2d(16, 16, 4, 2, 1), nn.ReLU()]
    model = nn.Sequential(*down, nn.ConvTranspose2d(16, 8, 2, 2), nn.ReLU(), nn.Conv2d(8, 1, 3, padding=1))
    optimizer = RMSprop(model.parameters(), 2e-3 if fixed else 0.1)
    learned = r_squared(test, pick=torch.sigmoid)
    return Setup(model, optimizer, batches, F.binary_cross_entropy_with_logits, 250, learned)


@case("lr_too_high", fitted=True)
def one_group_with_mistyped_rate(fixed):
    """The rate of a language model's transformer layers is typed as 3e-1 for 3e-3."""
    batches, test = split(*prose(), size=32)
    model = language_model(2)
    rest = [p for part in (model.letters, model.places, model.head) for p in part.parameters()]
    groups = [{"params": rest}, {"params": model.layers.parameters(), "lr": 3e-3 if fixed else 3e-1}]
    return Setup(model, AdamW(groups, 1e-2), batches, word_loss, 120, continues_text(test))


@case("lr_too_high")
def searched_exponent_with_wrong_base(fixed):
    """A search found a rate of ten to the -2.3, and the final run takes two to that power."""
    batches, test = split(*rings())
    model = mlp(2, 96, 96, 96, 96, 4)
    optimizer = NAdam(model.parameters(), (10 if fixed else 2) ** -2.3)
    return Setup(model, optimizer, batches, nn.MultiMarginLoss(), 200, accuracy(test))


@case("lr_too_high")
def policy_rate_of_tabular_method(fixed):
    """A policy network keeps the step size of 0.5 of a tabular method, and settles on one action."""

    def loss(logits, best):
        log_probabilities, advantages = play(logits.softmax(-1), best)
        return -(log_probabilities * advantages).mean()

    batches, test = split(*bandit(), size=128)
    model = mlp(6, 32, 32, 4, activation=nn.ELU)
    optimizer = Adam(model.parameters(), 3e-3 if fixed else 0.5)
    return Setup(model, optimizer, batches, loss, 250, accuracy(test))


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


@case("lr_too_high")
def adam_swapped_in_at_rate_of_sgd(fixed):
    """An image classifier's optimiser is changed to Adam, and the rate stays at 0.1."""
    model = nn.Sequential(*convolutions(1, 8), image_net())
    model[-1].body[0] = nn.Conv2d(8, 12, 3, 2, 1)
    return classification(
        digits(1, 8, 8), model, Adam(model.parameters(), 3e-3 if fixed else 0.1), 150, size=32
    )
