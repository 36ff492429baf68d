"""Train the survey's set-ups to the end. It can be resumed: results are added to `outcomes.json`."""

import json
import math
import sys
from functools import cache
from itertools import cycle, islice
from pathlib import Path

import torch

from benchmarks.survey.population import HALVES, STEPS, population, references
from skipscope._utils.files import write_text

FILE = Path(__file__).with_suffix(".json")
FAILS, TRAINS = 0.5, 0.85
"""The shares of the achievable fall in loss under which a run fails, and over which it trains."""


def train(recipe, model, optimizer=None):
    """The held-out loss after each of the usual lengths, up to the recipe's. None once it is not finite."""
    task, losses = recipe.task, {}
    optimizer = optimizer or recipe.optimizer(model)
    for step, (inputs, targets) in enumerate(islice(cycle(task.batches), recipe.steps), 1):
        optimizer.zero_grad()
        loss = task.loss(model(inputs), targets)
        if not loss.isfinite():
            break
        loss.backward()
        optimizer.step()
        if step in STEPS and math.isfinite(value := task.held_out_loss(model)):
            losses[step] = float(f"{value:.4g}")
    return [losses.get(steps) for steps in STEPS if steps <= recipe.steps]


@cache
def stored():
    return json.loads(FILE.read_text()) if FILE.exists() else {}


def losses(recipe):
    known = stored()
    if str(recipe) not in known:
        known[str(recipe)] = train(recipe, recipe.model())
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in known.items())
        write_text(FILE, "{\n" + ",\n".join(lines) + "\n}\n")
    return known[str(recipe)]


def share(recipe, trained=None):
    """The run's share of the fall from a constant guess's loss to the best reference's at the same step."""
    loss, constant = (trained or losses(recipe))[-1], recipe.task.constant_loss
    at = STEPS.index(recipe.steps)
    best = min(losses(each)[at] for each in references(recipe.task_name, recipe.family))
    return -math.inf if loss is None else (constant - loss) / (constant - best)


def outcome(share):
    return "fails" if share < FAILS else "trains" if share > TRAINS else "between"


def use_one_thread():
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # collapsed networks otherwise crawl through denormals


if __name__ == "__main__":
    use_one_thread()
    for half in HALVES:
        for recipe in population(half):
            print(f"{outcome(share(recipe)):8}{recipe}", file=sys.stderr, flush=True)
