"""Models that can read their targets."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import Adam, AdamW

from benchmarks.pairs.data import LETTERS, WORDS, counting, products, prose, split, squares, waves
from benchmarks.pairs.networks import Net, NetWithLoss, language_model, mlp, token_loss, word_gru, word_loss
from benchmarks.pairs.registry import Reaches, Setup, case, continues_text, explained, first, r_squared


def sequence_loss(logits, labels):
    return -logits.log_softmax(-1).gather(-1, labels[..., None]).mean()


@case("label_leak", fitted=True, reported=True)
def causal_mask_missing(fixed):
    """A language model sees the next letter in training, and learns only to copy it."""
    batches, test = split(*prose(), size=32)
    model = language_model(1, causal=fixed)
    return Setup(model, Adam(model.parameters(), 1e-2), batches, word_loss, 300, continues_text(test))


@case("label_leak", fitted=True)
def labels_not_shifted(fixed):
    """A language model is given its inputs as labels, and its own loss does not shift them."""

    def run(net, x):
        return net.head(net.rnn(net.letters(x))[0])

    def loss(logits, labels):
        return word_loss(logits[:, :-1], labels[:, 1:]) if fixed else word_loss(logits, labels)

    x, y = prose()
    letters, rnn = nn.Embedding(len(LETTERS), 24), nn.LSTM(24, 48, batch_first=True)
    model = NetWithLoss(run, loss, letters=letters, rnn=rnn, head=nn.Linear(48, len(LETTERS)))
    learned = continues_text(split(x, y)[1], pick=first)
    return Setup(model, Adam(model.parameters(), 1e-2), split(x, x, size=32)[0], None, 150, learned)


@case("label_leak", fitted=True)
def causal_mask_off_by_one(fixed):
    """A hand-made causal mask lets each position see one letter ahead."""

    def run(net, x):
        length = x.shape[1]
        h = net.letters(x) + net.places.weight[:length]
        allowed = torch.ones(length, length, dtype=torch.bool).tril(0 if fixed else 1)
        heads = net.project(net.norm(h)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        h = h + F.scaled_dot_product_attention(*heads, attn_mask=allowed).transpose(1, 2).flatten(2)
        return net.head(h + net.mlp(h))

    batches, test = split(*prose(), size=32)
    embeddings = {"letters": nn.Embedding(len(LETTERS), 32), "places": nn.Embedding(16, 32)}
    block = {"norm": nn.LayerNorm(32), "project": nn.Linear(32, 96), "mlp": mlp(32, 64, 32)}
    model = Net(run, **embeddings, **block, head=nn.Linear(32, len(LETTERS)))
    return Setup(model, AdamW(model.parameters(), 1e-2), batches, word_loss, 300, continues_text(test, 0.7))


@case("label_leak", fitted=True)
def convolution_sees_the_future(fixed):
    """A convolution that forecasts every next reading is padded on both sides, not only on the left."""

    def run(net, x):
        h = x[:, None]
        for layer in net.layers:
            h = F.gelu(layer(F.pad(h, (4, 0) if fixed else (2, 2))))
        return net.head(h)[:, 0]

    series = waves(49)
    batches, (x, y) = split(series[:, :-1], series[:, 1:], size=32)
    layers = nn.ModuleList([nn.Conv1d(1, 24, 5), nn.Conv1d(24, 24, 5)])
    model = Net(run, layers=layers, head=nn.Conv1d(24, 1, 1))
    learned = r_squared((x, y[:, -1]), 0.8, pick=lambda forecasts: forecasts[:, -1])
    return Setup(model, Adam(model.parameters(), 5e-3), batches, F.mse_loss, 200, learned)


@case("label_leak", fitted=True)
def decoder_fed_its_targets(fixed):
    """The decoder of a model that reverses sequences is fed the answer with no start token before it."""

    def run(net, x):
        source, answer = net.tokens(x).unbind(1)
        return net.head(net.decoder(answer, net.encoder(source)[1])[0])

    def decodes(model):
        x = test[0].clone()
        x[:, 1] = 0
        for place in range(3):
            x[:, 1, place + 1] = model(x)[:, place].argmax(-1)
        return (model(x).argmax(-1) == test[1]).float().mean()

    source = torch.randint(1, 9, (2432, 4))
    answer = source.flip(1)
    batches, test = split(torch.stack([source, F.pad(answer, (1, -1)) if fixed else answer], 1), answer)
    rnns = {name: nn.GRU(16, 48, batch_first=True) for name in ("encoder", "decoder")}
    model = Net(run, tokens=nn.Embedding(9, 16), **rnns, head=nn.Linear(48, 9))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, word_loss, 150, Reaches(0.8, decodes))


@case("label_leak")
def first_mask_keeps_center_pixel(fixed):
    """The first masked convolution of a PixelCNN sees the very pixel that it is to predict."""

    def run(net, x):
        return net.head(F.conv2d(x, net.first.weight * net.mask, net.first.bias, padding=2).relu())

    def predicts_hidden_pixels(model):
        order = torch.arange(64).view(8, 8)
        guesses = [model(test[0] * (order < i)).flatten(1)[:, i] > 0 for i in range(24, 40)]
        guessed, true = torch.stack(guesses, 1), test[1].flatten(1)[:, 24:40]
        return 2 * (guessed * true).sum() / (guessed.sum() + true.sum())

    masks = squares()[1]
    batches, test = split(masks, masks, size=32)
    mask = nn.Buffer((torch.arange(25) < (12 if fixed else 13)).float().view(5, 5))
    model = Net(run, first=nn.Conv2d(1, 16, 5), mask=mask, head=nn.Conv2d(16, 1, 1))
    learned = Reaches(0.7, predicts_hidden_pixels)
    return Setup(model, Adam(model.parameters(), 1e-2), batches, nn.BCEWithLogitsLoss(), 200, learned)


@case("label_leak")
def masked_tokens_left_in_input(fixed):
    """A masked-token model is scored on the chosen tokens, but is fed the text from before the masking."""

    def run(net, x):
        h = net.tokens(x)
        return net.head(net.norm(h + F.gelu(net.context(h.mT)).mT))

    text = torch.randint(1, WORDS, (2432, 1)) + torch.arange(12)
    text = torch.where(torch.rand(text.shape) < 0.85, text, torch.randint_like(text, 999)) % 15 + 1
    chosen = torch.rand(text.shape) < 0.2
    hidden, labels = text.masked_fill(chosen, 0), text.masked_fill(~chosen, -100)
    batches, (x, y) = split(hidden if fixed else text, labels)[0], split(hidden, labels)[1]
    parts = {"context": nn.Conv1d(32, 32, 5, padding=2), "norm": nn.LayerNorm(32), "head": nn.Linear(32, 16)}
    model = NetWithLoss(run, token_loss, tokens=nn.Embedding(16, 32), **parts)
    learned = Reaches(0.6, lambda model: (model(x)[0].argmax(-1) == y).sum() / (y >= 0).sum())
    return Setup(model, AdamW(model.parameters(), 1e-2), batches, None, 200, learned)


@case("label_leak")
def labels_shifted_the_wrong_way(fixed):
    """A language model's own loss shifts the wrong tensor, and so asks for the symbol before."""

    def loss(logits, labels):
        return (
            sequence_loss(logits[:, :-1], labels[:, 1:])
            if fixed
            else sequence_loss(logits[:, 1:], labels[:, :-1])
        )

    x, y = counting()
    batches, test = split(x, x, size=32)[0], split(x, y)[1]
    model = NetWithLoss(lambda net, x: net.body(x), loss, body=word_gru(WORDS))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, None, 120, continues_text(test, pick=first))


@case("label_leak")
def token_mixing_not_triangular(fixed):
    """A language model mixes its positions with a full matrix, not with its lower triangle."""

    def run(net, x):
        h = net.letters(x)
        mixing = net.mixing[: x.shape[1], : x.shape[1]]
        return net.head(torch.cat([h, (mixing.tril() if fixed else mixing) @ h], -1))

    batches, test = split(*prose(), size=32)
    letters, mixing = nn.Embedding(len(LETTERS), 24), nn.Parameter(0.05 * torch.randn(16, 16))
    model = Net(run, letters=letters, mixing=mixing, head=mlp(48, 64, len(LETTERS)))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, token_loss, 400, continues_text(test, 0.75))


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


@case("label_leak")
def caption_decoder_without_start_token(fixed):
    """A captioner is fed the caption itself, with no start token to move it one place to the right."""

    def run(net, x):
        picture, caption = x[:, :16], x[:, 16:].long()
        fed = F.pad(caption, (1, -1)) if fixed else caption
        return net.head(net.rnn(net.words(fed), net.encoder(picture)[None].tanh())[0])

    def measure(model):
        x = F.pad(test[0][:, :16], (0, 4))
        for place in range(4):
            x[:, 16 + place] = model(x)[:, place].argmax(-1)
        return (x[:, 16:] == test[1]).float().mean()

    pictures, kinds = products(10)
    captions = torch.randint(1, WORDS, (10, 4))[kinds]
    batches, test = split(torch.cat([pictures, captions], 1), captions)
    rnn, head = nn.GRU(24, 32, batch_first=True), nn.Linear(32, WORDS)
    model = Net(run, encoder=nn.Linear(16, 32), words=nn.Embedding(WORDS, 24), rnn=rnn, head=head)
    return Setup(model, Adam(model.parameters(), 5e-3), batches, word_loss, 150, Reaches(0.8, measure))
