"""Small reproductions of reported training failures."""

import itertools

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam

from benchmarks.pairs.data import LETTERS, digits, graphs, prose, split, standard, topics
from benchmarks.pairs.networks import (
    Net,
    convolutions,
    encoder,
    graph_net,
    language_model,
    letter_loss,
    mlp,
    small_cnn,
)
from benchmarks.pairs.registry import (
    Reaches,
    Setup,
    accuracy,
    case,
    continues_text,
    explained,
    r_squared,
)


@case("dead_units")
def dead_output_relu(fixed):
    """A ReLU on the single output is off for every input, as it is with some seeds."""
    x = torch.rand(1408, 8)
    batches, test = split(x, (x[:, :4].sum(1, keepdim=True) - 1).abs())
    body = mlp(8, 64, 64, 1)
    while (body(x) > 0).any():
        body = mlp(8, 64, 64, 1)
    model = nn.Sequential(*body, nn.Softplus() if fixed else nn.ReLU())
    return Setup(model, Adam(model.parameters(), 3e-3), batches, F.mse_loss, 300, r_squared(test))


@case("stuck")
def adapter_all_zero(fixed):
    """Both matrices of each low-rank adapter on a frozen network start at zero."""

    def run(net, x):
        return net.base(x) + net.up(net.down(x))

    def adapted(a, b):
        down, up = nn.Linear(a, 8, bias=False), nn.Linear(8, b, bias=False)
        nn.init.zeros_(up.weight)
        if not fixed:
            nn.init.zeros_(down.weight)
        return Net(run, base=nn.Linear(a, b).requires_grad_(False), down=down, up=up)

    batches, test = split(*digits(64))
    model = nn.Sequential(adapted(64, 64), nn.ReLU(), adapted(64, 64), nn.ReLU(), adapted(64, 10))
    optimizer = Adam([p for p in model.parameters() if p.requires_grad], 3e-3)
    return Setup(model, optimizer, batches, F.cross_entropy, 250, accuracy(test))


@case("lr_too_high", "token_collapse")
def post_norm_too_deep(fixed):
    """A post-norm transformer with no warm-up is too deep for a rate at which a shallow one learns."""
    batches, test = split(*prose(), size=32)
    model = language_model(2 if fixed else 10)
    return Setup(model, Adam(model.parameters(), 1.5e-2), batches, letter_loss, 120, continues_text(test))


@case("lr_too_high")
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


@case("lr_too_low")
def scheduler_stepped_every_batch(fixed):
    """A schedule meant for epochs is stepped after each batch, so the rate vanishes at once."""
    images = digits(1, 8, 8)[0]
    batches, test = split(F.avg_pool2d(images, 2), images)
    model = nn.Sequential(*convolutions(1, 16, 16), nn.Conv2d(16, 4, 3, padding=1), nn.PixelShuffle(2))
    optimizer, epochs = Adam(model.parameters(), 2e-3), 10
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, epochs // 2, 0.1)
    count = itertools.count(1)

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        loss = F.mse_loss(model(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
        if not fixed or next(count) % len(batches) == 0:
            schedule.step()
        return loss

    return Setup(model, optimizer, batches, F.mse_loss, epochs * len(batches), r_squared(test, 0.4), step)


@case("stale_gradients")
def forgotten_zero_grad(fixed):
    """Gradients are never cleared, so each step adds all the earlier ones."""

    def step(model, optimizer, batch):
        loss = F.cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
        if fixed:
            optimizer.zero_grad()
        return loss

    batches, test = split(*digits(1, 8, 8))
    model = small_cnn()
    return Setup(
        model, SGD(model.parameters(), 0.05, 0.9), batches, F.cross_entropy, 150, accuracy(test), step
    )


@case("not_updated")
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


@case("low_precision")
def half_precision_adam(fixed):
    """Adam's default epsilon is zero in half precision, so the first step divides by zero."""
    x, y = digits(64)
    batches, test = split(x.half(), y)
    model = mlp(64, 64, 64, 10).half()
    optimizer = Adam(model.parameters(), 1e-3, eps=1e-4 if fixed else 1e-8)
    return Setup(model, optimizer, batches, F.cross_entropy, 150, accuracy(test))


@case("stuck")
def no_grad_in_forward(fixed):
    """Most of a motion estimator runs under no_grad, so only its last layer is trained."""

    def run(net, x):
        with torch.set_grad_enabled(fixed and torch.is_grad_enabled()):
            features = net.body(x).mean((2, 3))
        return net.head(features)

    images = digits(8, 8)[0]
    moves = torch.randint(-1, 2, (len(images), 2))
    moved = torch.stack(
        [image.roll(move, (0, 1)) for image, move in zip(images, moves.tolist(), strict=True)]
    )
    batches, test = split(torch.stack([images, moved], 1), moves.float())
    model = Net(run, body=convolutions(2, 16, 16), head=nn.Linear(16, 2))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, F.mse_loss, 150, r_squared(test))


@case("loss_mismatch")
def softmax_before_cross_entropy(fixed):
    """The model ends in a softmax, and the loss applies another."""
    batches, test = split(*digits(1, 8, 8))
    model = small_cnn() if fixed else small_cnn().append(nn.Softmax(1))
    return Setup(model, SGD(model.parameters(), 0.01, 0.9), batches, F.cross_entropy, 250, accuracy(test))


@case("loss_broadcast")
def squared_error_broadcast(fixed):
    """Outputs of shape (n,) meet targets of shape (n, 1), so each is compared with all."""
    x = graphs(torch.randn(1408, 8, 4))
    batches, test = split(x, standard((x[..., :8] @ x[..., 8:9]).sum(1)))
    model = nn.Sequential(graph_net(8, 4, 1), nn.Flatten(0))

    def loss(outputs, targets):
        return F.mse_loss(outputs.view_as(targets) if fixed else outputs, targets)

    return Setup(model, Adam(model.parameters(), 3e-3), batches, loss, 150, r_squared(test))


@case("unbalanced_loss")
def vae_terms_unbalanced(fixed):
    """The reconstruction error is averaged while the divergence is summed, so the code goes unused."""

    def run(net, x):
        mean, log_variance = net.encoder(x).chunk(2, -1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        return net.decoder(code), mean, log_variance

    def loss(outputs, targets):
        images, mean, log_variance = outputs
        divergence = (mean**2 + log_variance.exp() - log_variance - 1).sum() / 2
        return F.mse_loss(images, targets, reduction="sum" if fixed else "mean") + divergence

    x = digits(64)[0]
    batches, test = split(x, x)
    model = Net(run, encoder=mlp(64, 64, 16), decoder=mlp(8, 64, 64))
    learned = Reaches(0.3, lambda model: explained(model(test[0])[0], test[1]))
    return Setup(model, Adam(model.parameters(), 3e-3), batches, loss, 300, learned)


@case("batch_mixing")
def batch_first_missing(fixed):
    """Batch-first sequences enter a sequence-first transformer, which attends across the batch."""

    def run(net, x):
        h = net.embed(x)
        for layer in net.layers:
            h = layer(h)
        return net.head(h[:, -1])

    x = torch.randn(1408, 10, 1)
    batches, test = split(x, standard(x.sum(1)))
    model = Net(run, embed=nn.Linear(1, 32), layers=encoder(1, batch_first=fixed), head=nn.Linear(32, 1))
    return Setup(model, Adam(model.parameters(), 3e-3), batches, F.mse_loss, 120, r_squared(test))


@case("label_leak")
def causal_mask_missing(fixed):
    """A language model sees the next letter in training, and learns only to copy it."""
    batches, test = split(*prose(), size=32)
    model = language_model(1, causal=fixed)
    return Setup(model, Adam(model.parameters(), 1e-2), batches, letter_loss, 300, continues_text(test))


@case("overflow")
def attention_row_fully_masked(fixed):
    """Padding is masked among queries as well as keys, so whole rows of the softmax are NaN."""

    def run(net, x):
        h, padding = net.letters(x), x == 0
        queries, keys, values = net.project(h).chunk(3, -1)
        mask = padding[:, None, :] if fixed else padding[:, None, :] | padding[:, :, None]
        weights = (queries @ keys.mT / 32**0.5).masked_fill(mask, -torch.inf).softmax(-1)
        return net.head(net.norm(h + weights @ values).mean(1))

    batches, test = split(*topics())
    letters = nn.Embedding(len(LETTERS), 32)
    model = Net(run, letters=letters, project=nn.Linear(32, 96), norm=nn.LayerNorm(32), head=nn.Linear(32, 4))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, F.cross_entropy, 100, accuracy(test))


@case("input_scale", "target_scale")
def unscaled_inputs_and_targets(fixed):
    """A regression is given inputs in the thousands and targets in the billions."""
    x = 4000 * torch.rand(1408, 1)
    batches, test = split(standard(x), standard(x**3)) if fixed else split(x, x**3)
    model = mlp(1, 50, 1)
    return Setup(model, Adam(model.parameters(), 1e-3), batches, F.mse_loss, 400, r_squared(test, 0.9))


@case("eval_mismatch")
def batch_norm_momentum_zero(fixed):
    """BatchNorm has momentum 0, so eval mode uses statistics that were never updated."""

    def block(a, b):
        norm = nn.BatchNorm2d(b, eps=1e-3, momentum=0.1 if fixed else 0.0)
        return [nn.Conv2d(a, b, 3, padding=1, bias=False), norm, nn.ReLU()]

    batches, test = split(*digits(1, 8, 8))
    body = [*block(1, 16), nn.MaxPool2d(2), *block(16, 16), *block(16, 16), *block(16, 32)]
    model = nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    return Setup(model, Adam(model.parameters(), 3e-3), batches, F.cross_entropy, 100, accuracy(test))
