"""Train each task at every half decade. It can be resumed: results are added to `sweeps.json`."""

import copy
import json
import math
import sys
from functools import cache
from itertools import cycle, islice
from pathlib import Path

import torch

from benchmarks.cache import remembered
from benchmarks.rates.population import CUSTOMARY, HALVES, STEPS, population
from benchmarks.survey.outcomes import use_one_thread
from skipscope._utils.files import write_text

FILE = Path(__file__).with_suffix(".json")
WARMUP = STEPS // 20
_MARGIN = 3
"""A sweep goes on for at least so many half decades on each side of its best rate."""


def train(problem, model, lr, warmup=WARMUP):
    """The held-out loss of a copy of the model, or None if it is not finite."""
    task, model = problem.task, copy.deepcopy(model)
    optimizer = problem.optimizer(model, lr)
    torch.manual_seed(0)
    for step, (inputs, targets) in enumerate(islice(cycle(task.batches), STEPS)):
        optimizer.param_groups[0]["lr"] = lr * min(
            (step + 1) / (warmup or 1), (STEPS - step) / (STEPS - warmup)
        )
        optimizer.zero_grad()
        loss = task.loss(model(inputs), targets)
        if not loss.isfinite():
            return None
        loss.backward()
        optimizer.step()
    loss = task.held_out_loss(model)
    return float(f"{loss:.4g}") if math.isfinite(loss) else None


def _sweep(problem):
    """Ten half decades round the customary rate, and more wherever the best is near an end."""
    model, middle = problem.model(), round(2 * math.log10(CUSTOMARY[problem.optimizer_name]))
    losses, wanted = {}, range(middle - 4, middle + 6)
    while missing := [each for each in wanted if each not in losses]:
        losses |= {each: train(problem, model, 10 ** (each / 2)) for each in missing}
        best = min(sorted(losses), key=lambda each: losses[each] or math.inf)
        wanted = range(max(best - _MARGIN, -16), min(best + _MARGIN, 6) + 1)
    return {
        "untrained": float(f"{problem.task.held_out_loss(model):.4g}"),
        "lowest": min(losses) / 2,
        "losses": [losses[each] for each in sorted(losses)],
    }


@cache
def _stored():
    return json.loads(FILE.read_text()) if FILE.exists() else {}


def sweep(problem):
    """The untrained loss, the logarithm of the lowest rate, and the loss at each rate from there up."""
    if problem.init == "repaired":  # its weights change with skipscope's code
        return remembered(f"sweep/{problem}", lambda: _sweep(problem))
    known = _stored()
    if str(problem) not in known:
        known[str(problem)] = _sweep(problem)
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in known.items())
        write_text(FILE, "{\n" + ",\n".join(lines) + "\n}\n")
    return known[str(problem)]


def best(problem):
    """The rate and its loss."""
    found = sweep(problem)
    loss = min(filter(None, found["losses"]))
    return 10 ** (found["lowest"] + found["losses"].index(loss) / 2), loss


def regret(problem, loss):
    """0 at the best rate, and 1 for a run that learns nothing or diverges."""
    untrained, (_, least) = sweep(problem)["untrained"], best(problem)
    return min(math.log(loss / least) / math.log(untrained / least), 1.0) if loss else 1.0


if __name__ == "__main__":
    use_one_thread()
    for half in HALVES:
        for problem in population(half):
            sweep(problem)
            print(problem.index, end=" ", file=sys.stderr, flush=True)
