"""Weights that the optimiser does not reach, and graphs that are cut."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import Adam, AdamW

from benchmarks.pairs.data import digits
from benchmarks.pairs.everyday.common import classification, detection, generation, regression
from benchmarks.pairs.networks import Net, mlp
from benchmarks.pairs.registry import case
from benchmarks.pairs.unseen.common import (
    WORDS,
    adam,
    beat_net,
    clouds,
    concrete,
    frauds,
    game_net,
    games,
    heartbeats,
    point_net,
    tank_net,
    tanks,
    ticket_net,
    tickets,
    wines,
)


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


@case("stuck")
def argmax_then_requires_grad(fixed):
    """The loss compares predicted grades with true ones, and `requires_grad_` silences the error."""

    def loss(logits, grades):
        if fixed:
            return F.cross_entropy(logits, grades)
        return F.mse_loss(logits.argmax(1).float().requires_grad_(), grades.float())

    model = mlp(11, 40, 6, activation=nn.Hardswish)
    return classification(wines(), model, adam(model), 150, loss)


@case("stuck")
def predictions_unscaled_through_numpy(fixed):
    """Predictions go through NumPy to undo a scaler before the loss."""

    def loss(outputs, levels):
        unscaled = (
            2 * outputs + 3 if fixed else torch.tensor(2 * outputs.detach().numpy() + 3, requires_grad=True)
        )
        return F.l1_loss(unscaled, 2 * levels + 3)

    model = tank_net(cell=nn.RNN)
    return regression(tanks(), model, adam(model), 120, loss)


@case("stuck")
def feature_method_decorated_with_no_grad(fixed):
    """A method for extracting features runs without gradients, and the forward pass calls it."""

    def features(net, x):
        return net.body(x)

    extract = features if fixed else torch.no_grad()(features)
    model = Net(lambda net, x: net.head(extract(net, x)), body=mlp(10, 48, 16), head=nn.Linear(16, 1))
    return detection(frauds(), model, adam(model, 1e-2), 200)


@case("stuck")
def example_losses_gathered_as_floats(fixed):
    """Each example's loss goes into a new tensor, and a weight penalty keeps `backward` from failing."""

    def loss(logits, labels):
        each = F.cross_entropy(logits, labels, reduction="none")
        gathered = torch.stack(list(each)) if fixed else torch.Tensor(each.tolist())
        return gathered.mean() + 1e-4 * model.head[-1].weight.square().sum()

    model = point_net()
    return classification(clouds(), model, adam(model), 100, loss, size=32)


@case("stuck")
def spikes_without_surrogate_gradient(fixed):
    """Spiking units compare their potential with a threshold, which passes no gradient."""

    def run(net, x):
        potential = net.synapses(x)
        spikes, smooth = (potential > 0).float(), (4 * potential).sigmoid()
        return net.readout(spikes + smooth - smooth.detach() if fixed else spikes)

    model = Net(run, synapses=nn.Linear(64, 16), readout=nn.Linear(16, 10))
    return classification(digits(64), model, adam(model, 1e-2), 150)


@case("stuck")
def word_vectors_cast_to_long(fixed):
    """Embeddings are cast to integers and back while a type error is being silenced."""
    model = ticket_net(lambda h: (h if fixed else h.long().float()).mean(1))
    nn.init.normal_(model.words.weight, std=0.3)
    return classification(tickets(), model, adam(model, 1e-2), 120)


@case("stuck", "identical_units", "dead_units")
def search_for_biases_zeroes_everything(fixed):
    """An initialiser zeroes what `name.find("bias")` is true of, and -1 is true as well."""
    model = beat_net()
    for name, parameter in model.named_parameters():
        if "bias" in name if fixed else name.find("bias"):
            nn.init.zeros_(parameter)
    return classification(heartbeats(), model, adam(model), 150, size=32)
