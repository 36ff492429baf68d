"""Layers whose output is the same for every input."""

from torch import nn
from torch.nn import functional as F
from torch.optim import Adam, AdamW

from benchmarks.pairs.data import WORDS, houses, motifs, requests, split
from benchmarks.pairs.networks import Net, mlp, motif_net
from benchmarks.pairs.registry import Setup, accuracy, case, f_score, regression


@case("bottleneck", "loss_mismatch")
def softmax_over_one_logit(fixed):
    """A binary classifier ends in a softmax over its single logit, which is always one."""
    x, y = motifs()
    batches, test = split(x, (y[:, None] == 1).float())
    model = motif_net(1).append(nn.Sigmoid() if fixed else nn.Softmax(1))
    learned = f_score(test, pick=lambda probabilities: probabilities - 0.5)
    return Setup(model, Adam(model.parameters(), 1e-2), batches, nn.BCELoss(), 150, learned)


@case("bottleneck")
def pooling_over_normalized_axis(fixed):
    """Tokens are averaged over the features that a layer norm has just centred, not over time."""

    def run(net, x):
        h = net.norm(net.mix(net.words(x)))
        return net.head(h.mean(1 if fixed else 2))

    batches, test = split(*requests())
    norm = nn.LayerNorm(8, elementwise_affine=False)
    model = Net(run, words=nn.Embedding(WORDS, 16), mix=mlp(16, 32, 8), norm=norm, head=nn.Linear(8, 4))
    return Setup(model, Adam(model.parameters(), 1e-2), batches, F.cross_entropy, 120, accuracy(test))


@case("bottleneck")
def block_with_norm_reused_as_output(fixed):
    """A regressor is built from one kind of block, so its single output also goes through a layer norm."""

    def block(a, b):
        return nn.Sequential(nn.Linear(a, b), nn.LayerNorm(b), nn.PReLU())

    model = nn.Sequential(block(7, 48), block(48, 48), nn.Linear(48, 1) if fixed else block(48, 1))
    return regression(houses(), model, AdamW(model.parameters(), 3e-3), 200)
