"""Outputs that depend on other examples, on their own targets, or on the mode."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import Adam, AdamW, RMSprop

from benchmarks.pairs.data import LETTERS, digits, prose, split, standard, waves
from benchmarks.pairs.networks import Net, NetWithLoss, convolutions, mlp
from benchmarks.pairs.registry import (
    Reaches,
    Setup,
    accuracy,
    case,
    continues_text,
    explained,
    first,
    r_squared,
)
from benchmarks.pairs.varied.common import (
    COUNT,
    TOKENS,
    chains,
    pixel_accuracy,
    recurrent_language_model,
    reviews,
    roads,
    sensors,
    token_loss,
)


@case("batch_mixing")
def lstm_steps_through_examples(fixed):
    """An LSTM lacks `batch_first`, so its last position has seen earlier examples and not earlier samples."""

    def run(net, x):
        return net.head(net.rnn(net.embed(x))[0][:, -1])

    x, y = reviews()
    x[:, -1] = 1  # the end token
    batches, test = split(x, y)
    rnn = nn.LSTM(12, 24, batch_first=fixed)
    model = Net(run, embed=nn.Embedding(TOKENS, 12), rnn=rnn, head=nn.Linear(24, 4))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, F.cross_entropy, 70, accuracy(test))


@case("batch_mixing")
def pixel_logits_unfolded_example_first(fixed):
    """A per-pixel head flattens its features pixel first, and unfolds its logits example first."""

    def run(net, x):
        h = net.body(x)
        logits = net.head(h.permute(2, 3, 0, 1).reshape(-1, 8))
        if fixed:
            return logits.view(6, 6, -1, 3).permute(2, 3, 0, 1)
        return logits.view(-1, 6, 6, 3).permute(0, 3, 1, 2)

    batches, test = split(*roads(), size=32)
    model = Net(run, body=convolutions(1, 8, 8), head=nn.Linear(8, 3))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, F.cross_entropy, 80, pixel_accuracy(test))


@case("batch_mixing")
def style_code_repeated_by_tile(fixed):
    """A code is spread over its example's points with `repeat` in place of `repeat_interleave`."""

    def run(net, x):
        code = net.encoder(x)
        codes = code.repeat_interleave(8, 0) if fixed else code.repeat(8, 1)
        places = torch.linspace(-1.5, 1.5, 8).repeat(len(x))[:, None]
        return net.decoder(torch.cat([codes, places], 1)).view(-1, 8)

    x = standard(torch.randn(COUNT, 1) + torch.randn(COUNT, 1) * torch.linspace(-1, 1, 8))
    batches, test = split(x, x, size=32)
    model = Net(run, encoder=mlp(8, 32, 4), decoder=mlp(5, 32, 1))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, F.mse_loss, 120, r_squared(test))


@case("batch_mixing")
def class_token_attends_across_batch(fixed):
    """A vision transformer's attention lacks `batch_first`, so its class token never meets its patches."""

    def run(net, x):
        h = torch.cat([net.token.expand(len(x), 1, -1), net.embed(x)], 1) + net.places
        normed = net.norm(h)
        return net.head((h + net.attention(normed, normed, normed, need_weights=False)[0])[:, 0])

    batches, test = split(*digits(4, 16))
    model = Net(
        run,
        token=nn.Parameter(torch.zeros(1, 1, 32)),
        places=nn.Parameter(0.5 * torch.randn(5, 32)),
        embed=nn.Linear(16, 32),
        norm=nn.LayerNorm(32),
        attention=nn.MultiheadAttention(32, 4, batch_first=fixed),
        head=nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 10)),
    )
    return Setup(model, AdamW(model.parameters(), 5e-3), batches, F.cross_entropy, 100, accuracy(test, 0.7))


@case("label_leak")
def fused_attention_not_causal(fixed):
    """A decoder calls `scaled_dot_product_attention` and leaves `is_causal` at its default."""

    def run(net, x):
        h = net.embed(x) + net.places.weight[: x.shape[1]]
        queries, keys, values = net.project(net.norm(h)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(queries, keys, values, is_causal=fixed)
        return net.head(h + net.merge(attended.transpose(1, 2).flatten(2)))

    x = torch.randint(8, (COUNT, 12))
    x[:, 1::2] = 8 + x[:, ::2]
    x = torch.cat([x, torch.randint(8, (COUNT, 1))], 1)
    batches, test = split(x[:, :-1], x[:, 1:], size=32)
    model = Net(
        run,
        embed=nn.Embedding(16, 32),
        places=nn.Embedding(12, 32),
        norm=nn.LayerNorm(32),
        project=nn.Linear(32, 96),
        merge=nn.Linear(32, 32),
        head=nn.Linear(32, 16),
    )

    def measure(model):
        """Minus the loss of the next token given only a prefix, which is ln(8) / 2 at best."""
        losses = [
            F.cross_entropy(model(test[0][:, : end + 1])[:, -1], test[1][:, end]) for end in range(2, 10)
        ]
        return -torch.stack(losses).mean()

    return Setup(model, AdamW(model.parameters(), 1e-2), batches, token_loss, 150, Reaches(-1.4, measure))


@case("label_leak")
def own_loss_forgets_to_shift(fixed):
    """A recurrent model is given its tokens as labels, and compares each position with its own token."""

    def loss(outputs, tokens):
        return token_loss(outputs[:, :-1], tokens[:, 1:]) if fixed else token_loss(outputs, tokens)

    x, y = chains()
    model = NetWithLoss(lambda net, x: net.body(x), loss, body=recurrent_language_model())
    learned = continues_text(split(x, y)[1], pick=first)
    return Setup(model, RMSprop(model.parameters(), 5e-3), split(x, x, size=32)[0], None, 80, learned)


@case("label_leak")
def gated_convolution_padded_same(fixed):
    """A gated convolutional language model pads with "same", so each position reads the next letter."""

    def run(net, x):
        h = net.embed(x).mT
        gated = F.glu(net.convolution(F.pad(h, (4, 0) if fixed else (2, 2))), 1)
        return net.head((h + gated).mT)

    x, y = prose()
    windows = torch.cat([x, y[:, -1:]], 1).flatten().unfold(0, 97, 97)
    batches, test = split(windows[:, :-1], windows[:, 1:], size=4)
    embed, head = nn.Embedding(len(LETTERS), 24), nn.Linear(24, len(LETTERS))
    model = Net(run, embed=embed, convolution=nn.Conv1d(24, 48, 5), head=head)
    return Setup(model, Adam(model.parameters(), 1e-2), batches, token_loss, 120, continues_text(test, 0.78))


@case("label_leak")
def forecaster_reads_both_directions(fixed):
    """A GRU that forecasts every next reading is bidirectional."""

    def run(net, x):
        return net.head(net.rnn(x)[0])

    series = waves(9)[..., None]
    batches, test = split(series[:, :-1], series[:, 1:], size=32)
    rnn = nn.GRU(1, 32 if fixed else 16, batch_first=True, bidirectional=not fixed)
    model = Net(run, rnn=rnn, head=nn.Linear(32, 1))
    learned = Reaches(0.8, lambda model: explained(model(test[0][:, :5])[:, -1], test[1][:, 4]))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, F.mse_loss, 120, learned)


@case("eval_mismatch")
def channel_dropout_always_training(fixed):
    """`F.dropout1d` is called without the module's mode, and drops channels in evaluation too."""

    def run(net, x):
        h = F.dropout1d(F.relu(net.convolution(x)), 0.5, net.training if fixed else True)
        return net.head(h)

    clean = waves(16)[:, None]
    batches, test = split(clean + 0.1 * torch.randn_like(clean), clean)
    model = Net(run, convolution=nn.Conv1d(1, 16, 5, padding=2), head=nn.Conv1d(16, 1, 1))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, F.mse_loss, 200, r_squared(test, 0.93))


@case("eval_mismatch")
def decay_given_as_norm_momentum(fixed):
    """A decay of 0.9997 from TensorFlow is converted faithfully, and is far too slow for a short run."""
    x, y = roads()
    batches, test = split(x, y, size=32)
    layers = []
    for width in (1, 8, 8, 8, 8):
        norm = nn.BatchNorm2d(8, momentum=0.1 if fixed else 1 - 0.9997)
        layers += [nn.Conv2d(width, 8, 3, padding=1, bias=False), norm, nn.ReLU()]
    model = nn.Sequential(*layers, nn.Conv2d(8, 3, 1))
    return Setup(model, Adam(model.parameters(), 5e-3), batches, F.cross_entropy, 60, pixel_accuracy(test))


@case("eval_mismatch")
def residual_blocks_share_batch_norm(fixed):
    """One batch norm serves every block of a residual network, so its running statistics suit none."""

    def run(net, x):
        total = net.start(x)
        for index, layer in enumerate(net.layers):
            total = total + layer(F.relu(net.norms[index if fixed else 0](total)))
        return net.head(F.relu(net.norms[-1 if fixed else 0](total)))

    batches, test = split(*sensors())
    layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(3))
    norms = nn.ModuleList(nn.BatchNorm1d(32) for _ in range(4 if fixed else 1))
    model = Net(run, start=nn.Linear(6, 32), layers=layers, norms=norms, head=nn.Linear(32, 1))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, F.mse_loss, 140, r_squared(test, 0.85))
