"""Weights that the optimiser does not hold, or that no gradient reaches."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, RMSprop
from torch.utils.checkpoint import checkpoint

from benchmarks.pairs.common.common import fields, melodies, mixture, pendulum, pretrained
from benchmarks.pairs.data import digit_properties, digits, split
from benchmarks.pairs.everyday.common import (
    above_half,
    causal,
    classification,
    customers,
    demand,
    detection,
    generation,
    image_net,
    motions,
    products,
    regression,
    sequence_cnn,
    spirals,
    transformer,
    u_net,
)
from benchmarks.pairs.networks import Net, mlp
from benchmarks.pairs.registry import case, first


@case("not_updated")
def blocks_appended_to_python_list(fixed):
    """A coordinate network of variable depth keeps its hidden layers in an ordinary list."""

    def run(net, x):
        for layer in net.hidden:
            x = layer(x).tanh()
        return net.out(x)

    hidden = [nn.Linear(a, 32) for a in (2, 32, 32)]
    model = Net(run, hidden=nn.ModuleList(hidden) if fixed else hidden, out=nn.Linear(32, 3))
    return classification(spirals(), model, Adam(model.parameters(), 1e-2), 200)


@case("not_updated")
def notebook_cell_rebuilds_model(fixed):
    """The cell that builds the model is run again, and the one that builds the optimiser is not."""
    model = u_net()
    optimizer = RMSprop(model.parameters(), 2e-3)
    model = u_net()
    if fixed:
        optimizer = RMSprop(model.parameters(), 2e-3)
    return regression(fields(), model, optimizer, 100, size=16)


@case("not_updated")
def classifier_swapped_after_optimizer(fixed):
    """A frozen backbone's optimiser is made for its old classifier, which is then replaced."""
    x, y = digits(1, 8, 8)
    model = pretrained(image_net(), split(x, y)[0], steps=60)
    model.body.requires_grad_(False)
    old, model.head = model.head, mlp(96, 32, 4)
    optimizer = SGD((model.head if fixed else old).parameters(), 0.02, 0.9)
    return detection((x, digit_properties(y)), model, optimizer, 150)


@case("not_updated")
def prototypes_kept_as_plain_tensor(fixed):
    """A radial network's centres and read-out are tensors that want gradients, but not parameters."""

    def run(net, x):
        return (-(x[:, None] - net.centers).square().sum(-1) * net.log_sharpness.exp()).exp() @ net.read

    wrap = nn.Parameter if fixed else torch.Tensor.requires_grad_
    centers, read = wrap(torch.randn(40, 2)), wrap(0.1 * torch.randn(40, 3))
    model = Net(run, centers=centers, read=read, log_sharpness=nn.Parameter(torch.ones(())))
    return classification(spirals(), model, Adam(model.parameters(), 2e-2), 200)


@case("not_updated")
def decay_groups_drop_matrices(fixed):
    """Of the groups with and without weight decay, only the one of biases and gains is passed on."""
    model = transformer(causal)
    plain = {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0}
    decayed = {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": 0.05}
    return generation(melodies(), model, AdamW([plain, decayed] if fixed else [plain], 3e-3), 120, size=32)


@case("not_updated")
def encoder_listed_twice_for_decoder(fixed):
    """An autoencoder's optimiser collects the encoder's parameters twice, and the decoder's never."""
    x = digits(64)[0]
    x = x - x.mean(0)
    model = Net(lambda net, x: net.decoder(net.encoder(x)), encoder=mlp(64, 64, 16), decoder=mlp(16, 64, 64))
    parts = (model.encoder, model.decoder if fixed else model.encoder)
    parameters = dict.fromkeys(p for part in parts for p in part.parameters())
    return regression((x, x), model, Adam(list(parameters), 3e-3), 300, mark=0.6)


@case("not_updated")
def lazy_head_made_on_first_call(fixed):
    """A head is created in the first forward pass, once its width is known, after the optimiser."""

    def run(net, x):
        h = net.body(x)
        if net.head is None:
            net.head = nn.Linear(h.shape[1], 40)
        return net.head(h)

    x, y = products(40)
    model = Net(run, body=nn.Sequential(nn.Linear(16, 12), nn.Tanh()), head=None)
    early = list(model.parameters())
    model(x[:2])
    return classification((x, y), model, SGD(model.parameters() if fixed else early, 0.05, 0.9), 200)


@case("stuck")
def loss_rewrapped_to_silence_error(fixed):
    """A loss is computed in NumPy, and wrapped in a new tensor that wants a gradient."""

    def loss(outputs, targets):
        if fixed:
            return ((outputs - targets) ** 2).mean()
        return torch.tensor(((outputs.detach().numpy() - targets.numpy()) ** 2).mean(), requires_grad=True)

    model = sequence_cnn(1, 1)
    return regression(demand(), model, Adam(model.parameters(), 3e-3), 150, loss)


@case("stuck")
def probabilities_rounded_before_loss(fixed):
    """A binary classifier rounds its probabilities in `forward`, where rounding has no slope."""

    def run(net, x):
        p = net.body(x).sigmoid()
        return p if fixed else p.round()

    model = Net(run, body=mlp(9, 48, 1))
    return detection(customers(), model, Adam(model.parameters(), 1e-2), 200, nn.BCELoss(), pick=above_half)


@case("stuck", "not_updated")
def reentrant_checkpoint_of_first_block(fixed):
    """A reentrant checkpoint wraps the body, whose input wants no gradient, so none reaches its weights."""

    def run(net, x):
        return net.head(checkpoint(net.body, x, use_reentrant=not fixed))

    model = Net(run, body=mlp(12, 48, 12).append(nn.GELU()), head=nn.Linear(12, 5))
    return classification(mixture(), model, Adam(model.parameters(), 3e-3), 150)


@case("stuck")
def lstm_output_detached_with_state(fixed):
    """The helper that detaches a state between batches is applied to the LSTM's outputs."""

    def run(net, x):
        outputs = net.rnn(x)[0]
        return net.head((outputs if fixed else outputs.detach())[:, -1])

    model = Net(run, rnn=nn.LSTM(3, 24, batch_first=True), head=nn.Linear(24, 4))
    return classification(motions(), model, Adam(model.parameters(), 5e-3), 150)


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


@case("stuck")
def heads_collected_in_new_tensor(fixed):
    """Two heads' outputs are joined by `torch.Tensor([...])`, and only an offset after it learns."""

    def run(net, x):
        parts = [head(x)[:, 0] for head in net.heads]
        joined = torch.stack(parts) if fixed else torch.Tensor([part.tolist() for part in parts])
        return joined.T + net.offset

    heads = nn.ModuleList(mlp(3, 48, 1) for _ in range(2))
    model = Net(run, heads=heads, offset=nn.Parameter(torch.zeros(2)))
    return regression(pendulum(), model, Adam(model.parameters(), 5e-3), 200)


@case("stuck", "identical_units")
def own_layers_start_at_zero(fixed):
    """Hand-written dense layers create their weights with `torch.zeros`, as for softmax regression."""

    def dense(a, b):
        weight = torch.randn(a, b) / a**0.5 if fixed else torch.zeros(a, b)
        return Net(lambda net, x: x @ net.w + net.b, w=nn.Parameter(weight), b=nn.Parameter(torch.zeros(b)))

    model = nn.Sequential(dense(64, 48), nn.ReLU(), dense(48, 10))
    return classification(digits(64), model, SGD(model.parameters(), 0.1), 250)
