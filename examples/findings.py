"""A small set-up for each finding that triggers it. For example: python examples/findings.py collapse"""

import sys

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.optim import SGD, Adam
from torch.utils.data import DataLoader, TensorDataset

import skipscope
from skipscope.models import HighwayBlock

IMAGES, LABELS = map(torch.tensor, load_digits(return_X_y=True))
INPUTS = ((IMAGES - IMAGES.mean()) / IMAGES.std()).float()
EXAMPLES = {}


def example(function):
    """The function's name is the finding's code."""
    EXAMPLES[function.__name__] = function
    return function


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def stack(depth=1, *after, width=64, outputs=10, gain=2**0.5):
    """Each hidden layer is followed by new modules from `after`, or else by a ReLU."""
    model = nn.Sequential()
    for fan_in in [64] + [width] * (depth - 1):
        layer = nn.Linear(fan_in, width)
        nn.init.normal_(layer.weight, std=gain / fan_in**0.5)
        nn.init.zeros_(layer.bias)
        model.extend([layer, *(make() for make in after or [nn.ReLU])])
    return model.append(nn.Linear(width, outputs))


def check(model, inputs=INPUTS, targets=LABELS, **setup):
    loader = DataLoader(TensorDataset(inputs, targets), batch_size=64, drop_last=True)
    return skipscope.diagnose(model, loader, predict=False, **setup)


def with_adam(model, lr=1e-3, **setup):
    return check(model, optimizer=Adam(model.parameters(), lr), **setup)


def watched(rate=lambda step: 0.05, *, clears=True):
    model = stack(3)
    optimizer = SGD(model.parameters(), 1.0, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
    with skipscope.watch() as run:
        for batch in torch.randint(len(INPUTS), (200, 64)):
            if clears:
                optimizer.zero_grad()
            F.cross_entropy(model(INPUTS[batch]), LABELS[batch]).backward()
            optimizer.step()
            scheduler.step()
    return run.report


@example
def bad_data():
    return check(stack(), INPUTS.index_fill(0, torch.tensor(700), torch.nan))


@example
def not_updated():
    return check(stack(), optimizer=Adam(stack().parameters()))


@example
def low_precision():
    return with_adam(stack().half(), inputs=INPUTS.half())


@example
def loss_mismatch():
    return check(stack().append(nn.Softmax(1)), loss=F.cross_entropy)


@example
def loss_broadcast():
    return check(stack(outputs=1), targets=INPUTS[:, 20], loss=lambda output, y: (output - y).square().mean())


@example
def unbalanced_loss():
    model = stack()
    return check(model, optimizer=SGD(model.parameters(), 0.01, weight_decay=50))


@example
def input_scale():
    return with_adam(stack(), inputs=1000 * INPUTS)


@example
def target_scale():
    return with_adam(stack(outputs=1), targets=1e5 * LABELS[:, None], loss=F.mse_loss)


@example
def batch_mixing():
    return check(stack().insert(0, Apply(lambda x: x.T.reshape(x.shape))))


@example
def label_leak():
    tokens = torch.randint(20, (256, 12))
    model = nn.Sequential(nn.Embedding(20, 32), nn.Linear(32, 20))
    return check(model, tokens, tokens, loss=lambda output, y: F.cross_entropy(output.mT, y))


@example
def eval_mismatch():
    return check(stack(1, nn.ReLU, lambda: Apply(F.dropout)))


@example
def lr_too_high():
    return with_adam(stack(3), lr=1.0)


@example
def lr_too_low():
    return with_adam(stack(3), lr=1e-7)


@example
def not_learning():
    return with_adam(stack(3), targets=torch.randint_like(LABELS, 10), steps=100)


@example
def stale_gradients():
    return watched(clears=False)


@example
def diverging():
    return watched(lambda step: 0.05 if step < 100 else 1.0)


@example
def bottleneck():
    return check(stack(outputs=1).extend([nn.LayerNorm(1), nn.Linear(1, 10)]))


@example
def norm_eps():
    return check(stack(3, lambda: nn.BatchNorm1d(64, 64), nn.ReLU))


@example
def overflow():
    return check(stack(50, gain=10))


@example
def stuck():
    return check(stack(2, gain=0))


@example
def dead_units():
    model = stack(2)
    nn.init.constant_(model[2].bias, -20)
    return check(model)


@example
def identical_units():
    model = stack(2)
    for weight in model.parameters():
        nn.init.constant_(weight, 0.01)
    return check(model)


@example
def oversized_head():
    model = stack()
    nn.init.normal_(model[-1].weight, std=5)
    return check(model)


@example
def exploding_gradients():
    return check(stack(1, lambda: Apply(lambda x: torch.where(x > 0, x.sqrt(), 0))))


@example
def open_gates():
    return check(nn.Sequential(*(HighwayBlock(64, gate_bias=0.0) for _ in range(60)), nn.Linear(64, 10)))


@example
def exploding_activations():
    return check(stack(12, gain=4))


@example
def saturated_units():
    return check(stack(8, nn.Tanh, gain=10))


@example
def vanishing_activations():
    return check(stack(20, gain=0.5))


@example
def token_collapse():
    layers = [nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True) for _ in range(24)]
    model = nn.Sequential(nn.Linear(8, 32), *layers, Apply(lambda x: x.mean(1)), nn.Linear(32, 10))
    for weight in filter(lambda each: each.ndim == 2, model.parameters()):
        nn.init.kaiming_normal_(weight)
    return check(model, INPUTS.view(-1, 8, 8))


@example
def collapse():
    return check(stack(10, nn.Sigmoid, gain=1))


@example
def dropout_noise():
    return check(stack(12, nn.ReLU, lambda: nn.Dropout(0.7), gain=0.8))


@example
def chaos():
    return check(stack(50, lambda: nn.BatchNorm1d(64), nn.ReLU))


@example
def rank_collapse():
    return check(stack(4, width=8))


@example
def vanishing_gradients():
    return check(stack(1, nn.ReLU, lambda: Apply(lambda x: x.detach() + 1e-30 * x)))


@example
def slow_learning():
    model = stack(6, lambda: nn.LayerNorm(64, elementwise_affine=False), nn.Tanh, gain=100)
    return check(model.append(Apply(lambda x: x / 10)))


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in EXAMPLES:
        sys.exit(f"Name one finding: {', '.join(EXAMPLES)}")
    torch.manual_seed(0)
    print(EXAMPLES[sys.argv[1]]())
