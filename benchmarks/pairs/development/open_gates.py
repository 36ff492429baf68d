"""Highway gates that start open."""

from torch import nn
from torch.optim import SGD

from benchmarks.pairs.data import products
from benchmarks.pairs.networks import Net
from benchmarks.pairs.registry import case, classification


@case("open_gates")
def gate_bias_of_other_convention(fixed):
    """Twenty highway layers start with the bias meant for a carry gate on their transform gate."""

    def run(net, x):
        gate = net.gate(x).sigmoid()
        return gate * net.transform(x).relu() + (1 - gate) * x

    layers = [Net(run, gate=nn.Linear(24, 24), transform=nn.Linear(24, 24)) for _ in range(20)]
    for layer in layers:
        nn.init.constant_(layer.gate.bias, -3 if fixed else 3)
    model = nn.Sequential(nn.Linear(16, 24), *layers, nn.Linear(24, 20))
    return classification(products(), model, SGD(model.parameters(), 0.05, 0.9), 120)
