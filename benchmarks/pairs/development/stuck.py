"""Weights that get no gradient."""

import torch
from torch import nn
from torch.distributions import Categorical, Normal, kl_divergence
from torch.nn import functional as F
from torch.optim import SGD, Adam
from torch.utils.checkpoint import checkpoint

from benchmarks.pairs.data import (
    WORDS,
    bandit,
    demand,
    digits,
    mixture,
    requests,
    split,
    squares,
    stripes,
    waves,
)
from benchmarks.pairs.networks import (
    Net,
    NetWithLoss,
    convolutions,
    dice,
    mlp,
    residual,
    segmenter,
    sequence_cnn,
)
from benchmarks.pairs.registry import (
    Setup,
    accuracy,
    case,
    classification,
    f_score,
    first,
    pretrained,
    r_squared,
    regression,
)


@case("stuck", fitted=True, reported=True)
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


@case("stuck", fitted=True, reported=True)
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


@case("stuck", fitted=True)
def dice_of_thresholded_mask(fixed):
    """The Dice loss thresholds the prediction, and `requires_grad_` silences the error that follows."""

    def loss(logits, masks):
        if fixed:
            return 1 - dice(logits.sigmoid(), masks)
        return (1 - dice((logits.sigmoid() > 0.5).float(), masks)).requires_grad_()

    batches, test = split(*squares(), size=32)
    model = segmenter()
    return Setup(model, Adam(model.parameters(), 5e-3), batches, loss, 150, f_score(test))


@case("stuck", fitted=True)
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


@case("stuck", fitted=True)
def rounding_without_straight_through(fixed):
    """An autoencoder rounds its code, and the gradient of rounding is zero."""

    def run(net, x):
        code = 4 * net.encoder(x).tanh()
        return net.decoder(code + (code.round() - code).detach() if fixed else code.round())

    x = digits(64)[0]
    batches, test = split(x, x)
    model = Net(run, encoder=mlp(64, 64, 8), decoder=mlp(8, 64, 64))
    return Setup(model, Adam(model.parameters(), 3e-3), batches, F.mse_loss, 400, r_squared(test, 0.5))


@case("stuck", fitted=True)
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


@case("stuck")
def perceptual_loss_under_no_grad(fixed):
    """A frozen feature network runs under `no_grad` for the prediction too, so only a penalty is left."""
    x, y = digits(64)
    features = pretrained(mlp(64, 128, 10), split(x, y)[0])[:2].requires_grad_(False).eval()

    def loss(restored, clean):
        with torch.set_grad_enabled(fixed and torch.is_grad_enabled()):
            perceptual = F.mse_loss(features(restored), features(clean))
        return perceptual + 0.01 * restored.square().mean()

    batches, test = split(x * (torch.rand_like(x) > 0.2), x)
    model = mlp(64, 128, 64, activation=nn.SiLU)
    return Setup(model, Adam(model.parameters(), 5e-3), batches, loss, 400, r_squared(test, 0.4))


@case("stuck", "not_updated")
def pruned_kernel_wrapped_as_parameter(fixed):
    """A pruned kernel is wrapped in `nn.Parameter` at each call, which starts a new graph."""

    def run(net, x):
        kernel = net.conv.weight * net.mask
        return F.conv2d(x, kernel if fixed else nn.Parameter(kernel), net.conv.bias, padding=1)

    def pruned(a, b):
        layer = Net(run, conv=nn.Conv2d(a, b, 3))
        layer.register_buffer("mask", (torch.rand(b, a, 3, 3) < 0.7).float())
        return layer

    batches, test = split(*squares(), size=32)
    model = nn.Sequential(pruned(1, 12), nn.LeakyReLU(), pruned(12, 1))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, nn.BCEWithLogitsLoss(), 150, f_score(test))


@case("stuck")
def student_detached_for_teacher(fixed):
    """A distillation loss detaches the student's logits in place of the teacher's."""

    def run(net, x):
        return net.student(x), net.teacher(x)

    def loss(outputs, _):
        student, teacher = outputs
        student, teacher = (student, teacher.detach()) if fixed else (student.detach(), teacher)
        return 4 * F.cross_entropy(student / 2, (teacher / 2).softmax(-1))

    batches, test = split(*digits(64))
    model = Net(run, student=mlp(64, 24, 10), teacher=pretrained(mlp(64, 96, 10), batches, steps=100))
    optimizer = Adam(model.student.parameters(), 5e-3)
    return Setup(model, optimizer, batches, loss, 150, accuracy(test, pick=first))


@case("stuck")
def forces_without_create_graph(fixed):
    """Forces are the gradient of an energy, taken without `create_graph`, so their error trains nothing."""

    @torch.enable_grad()
    def run(net, x):
        x = x.detach().requires_grad_()
        energy = net.energy(x)
        return -torch.autograd.grad(energy.sum(), x, retain_graph=True, create_graph=fixed)[0], energy

    def loss(outputs, forces):
        return F.mse_loss(outputs[0], forces) + 0.01 * outputs[1].mean() ** 2

    x = torch.randn(2432, 3)
    batches, test = split(x, -x.sin() - 0.3 * (x.roll(1, 1) + x.roll(-1, 1)))
    model = Net(run, energy=mlp(3, 48, 48, 1, activation=nn.SiLU))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, loss, 200, r_squared(test, pick=first))


@case("stuck", "dead_units")
def norm_gains_zeroed_on_trunk(fixed):
    """Every batch norm's gain starts at zero, also the stem's, where only the branches' last were meant."""

    def normed(a, size):
        return [nn.Conv2d(a, 16, size, padding=size // 2, bias=False), nn.BatchNorm2d(16)]

    batches, test = split(*stripes(), size=32)
    block = residual(*normed(16, 3), nn.ReLU(), *normed(16, 1))
    model = nn.Sequential(*normed(1, 3), nn.ReLU(), block, nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten())
    model.append(nn.Linear(16, 4))
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    for norm in norms[-1:] if fixed else norms:
        nn.init.zeros_(norm.weight)
    return Setup(model, Adam(model.parameters(), 1e-2), batches, F.cross_entropy, 100, accuracy(test))


@case("stuck")
def code_drawn_with_sample(fixed):
    """A variational bottleneck draws its code with `sample`, so the labels never reach the encoder."""

    def run(net, x):
        mean, spread = net.encoder(x).chunk(2, -1)
        posterior = Normal(mean, F.softplus(spread) + 1e-3)
        code = posterior.rsample() if fixed else posterior.sample()
        return net.head(code if net.training else mean), kl_divergence(posterior, Normal(0, 1))

    def loss(outputs, labels):
        return F.cross_entropy(outputs[0], labels) + 0.01 * outputs[1].mean()

    batches, test = split(*mixture())
    model = Net(run, encoder=mlp(12, 48, 12), head=nn.Linear(6, 5))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, loss, 150, accuracy(test, pick=first))


@case("stuck")
def state_detached_after_each_step(fixed):
    """A recurrent cell's state is detached after every step, where after every sequence was meant."""

    def run(net, x):
        state = None
        for word in net.words(x).unbind(1):
            state = net.cell(word, state)
            state = state if fixed else state.detach()
        return net.head(state)

    batches, test = split(*requests())
    model = Net(run, words=nn.Embedding(WORDS, 16), cell=nn.GRUCell(16, 32), head=nn.Linear(32, 4))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, F.cross_entropy, 100, accuracy(test))


@case("stuck")
def terms_summed_as_numbers(fixed):
    """The main term is read with `item` for the log and then added, so only the side term trains."""

    def run(net, x):
        code = net.encoder(x)
        return net.head(code), F.mse_loss(net.decoder(code), x)

    def loss(outputs, labels):
        main = F.cross_entropy(outputs[0], labels, label_smoothing=0.1)
        return (main if fixed else main.item()) + 0.3 * outputs[1]

    batches, test = split(*mixture())
    model = NetWithLoss(run, loss, encoder=mlp(12, 48, 16), decoder=mlp(16, 32, 12), head=nn.Linear(16, 5))
    learned = accuracy(test, pick=lambda output: output[0][0])
    return Setup(model, Adam(model.parameters(), 3e-3), batches, None, 150, learned)


@case("stuck")
def actor_action_detached(fixed):
    """An actor's action is detached before the frozen critic, as is right only for the critic's update."""

    def run(net, states):
        action = net.actor(states).tanh()
        return action, net.critic(torch.cat([states, action if fixed else action.detach()], 1))

    def loss(outputs, _targets):
        return -outputs[1].mean() + 1e-2 * outputs[0].square().mean()

    states, tried = torch.randn(1664, 2), 2 * torch.rand(1664, 1) - 1
    best = 0.7 * (states[:, :1] - states[:, 1:]).tanh()
    experience = split(torch.cat([states, tried], 1), -(tried - best).abs())[0]
    critic = pretrained(mlp(3, 64, 64, 1), experience, F.mse_loss, lr=1e-2).requires_grad_(False)
    batches, test = split(states, best)
    model = Net(run, actor=mlp(2, 32, 1), critic=critic)
    return Setup(model, Adam(model.actor.parameters(), 3e-3), batches, loss, 120, r_squared(test, pick=first))


@case("stuck")
def loss_rewrapped_to_silence_error(fixed):
    """A loss is computed in NumPy, and wrapped in a new tensor that wants a gradient."""

    def loss(outputs, targets):
        if fixed:
            return ((outputs - targets) ** 2).mean()
        return torch.tensor(((outputs.detach().numpy() - targets.numpy()) ** 2).mean(), requires_grad=True)

    model = sequence_cnn(1, 1)
    return regression(demand(), model, Adam(model.parameters(), 3e-3), 150, loss)


@case("stuck", "not_updated")
def reentrant_checkpoint_of_first_block(fixed):
    """A reentrant checkpoint wraps the body, whose input wants no gradient, so none reaches its weights."""

    def run(net, x):
        return net.head(checkpoint(net.body, x, use_reentrant=not fixed))

    model = Net(run, body=mlp(12, 48, 12).append(nn.GELU()), head=nn.Linear(12, 5))
    return classification(mixture(), model, Adam(model.parameters(), 3e-3), 150)


@case("stuck")
def codebook_lookup_cuts_encoder(fixed):
    """A vector quantiser passes on the nearest code with no straight-through or commitment term."""

    def run(net, x):
        h = net.encoder(x)
        code = net.book(torch.cdist(h, net.book.weight).argmin(1))
        gap = (code - h.detach()).square().mean(1)
        if fixed:
            return net.head(h + (code - h).detach()), gap + 0.25 * (h - code.detach()).square().mean(1)
        return net.head(code), gap

    def loss(outputs, labels):
        return F.cross_entropy(outputs[0], labels) + outputs[1].mean()

    model = Net(run, encoder=mlp(12, 48, 8), book=nn.Embedding(32, 8), head=nn.Linear(8, 5))
    nn.init.normal_(model.book.weight, std=0.3)
    return classification(mixture(), model, Adam(model.parameters(), 5e-3), 250, loss, pick=first)


@case("stuck", "identical_units")
def own_layers_start_at_zero(fixed):
    """Hand-written dense layers create their weights with `torch.zeros`, as for softmax regression."""

    def dense(a, b):
        weight = torch.randn(a, b) / a**0.5 if fixed else torch.zeros(a, b)
        return Net(lambda net, x: x @ net.w + net.b, w=nn.Parameter(weight), b=nn.Parameter(torch.zeros(b)))

    model = nn.Sequential(dense(64, 48), nn.ReLU(), dense(48, 10))
    return classification(digits(64), model, SGD(model.parameters(), 0.1), 250)
