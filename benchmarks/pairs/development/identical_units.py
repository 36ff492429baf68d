"""Units that start alike and stay alike."""

from torch import nn
from torch.nn import functional as F
from torch.optim import SGD

from benchmarks.pairs.data import split, table
from benchmarks.pairs.networks import initialized, mlp
from benchmarks.pairs.registry import Setup, case, r_squared


@case("identical_units", fitted=True)
def constant_weights(fixed):
    """Every weight starts at 0.01, so each layer acts as one unit."""
    batches, test = split(*table())
    initialize = nn.init.xavier_uniform_ if fixed else lambda weight: nn.init.constant_(weight, 0.01)
    model = initialized(mlp(8, 64, 64, 1), initialize)
    return Setup(model, SGD(model.parameters(), 0.02, 0.9), batches, F.mse_loss, 300, r_squared(test, 0.8))
