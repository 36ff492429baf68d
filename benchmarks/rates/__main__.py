"""The regret of a whole run at `find_lr`'s rate, beside torch-lr-finder's and the customary rate."""

import argparse
import contextlib
import copy
import io
import sys
import warnings
from collections import defaultdict
from statistics import median

import numpy as np

import skipscope
from benchmarks.output import print_table
from benchmarks.rates.population import CUSTOMARY, HALVES, STEPS, population
from benchmarks.rates.sweeps import best, regret, train
from benchmarks.survey.outcomes import use_one_thread

NEAR, RUINED = 0.1, 0.5


def range_test(problem, model):
    """torch-lr-finder's suggestion, at the steepest fall, and a tenth of the rate of its lowest loss."""
    from torch_lr_finder import LRFinder

    model = copy.deepcopy(model)
    finder = LRFinder(model, problem.optimizer(model, 1e-7), problem.task.loss)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        finder.range_test(problem.task.loader(), end_lr=100, num_iter=200)
    rates, losses = (np.array(finder.history[key]) for key in ("lr", "loss"))
    losses = np.nan_to_num(losses, nan=np.inf)
    shown = slice(10, -5) if len(rates) > 17 else slice(None)  # as its plot does by default
    return float(rates[shown][np.nanargmin(np.gradient(losses[shown]))]), float(rates[losses.argmin()] / 10)


def regrets(problem, peers):
    model, task = problem.model(), problem.task
    found = skipscope.find_lr(
        model, task.loader(), loss=task.loss, optimizer=problem.optimizer(model), steps=STEPS
    )

    def at(lr, **warmup):
        return regret(problem, lr and train(problem, model, lr, **warmup))

    results = {"find_lr": at(found.lr, warmup=found.warmup)}
    if peers:
        steepest, tenth = range_test(problem, model)
        results |= {
            "find_lr, with the sweep's warm-up": at(found.lr),
            "find_lr, the low end of its range": at(found.low, warmup=found.warmup),
            "find_lr, the high end of its range": at(found.high, warmup=found.warmup),
            "torch-lr-finder, steepest fall": at(steepest),
            "torch-lr-finder, a tenth of the minimum": at(tenth),
            "The customary rate": at(CUSTOMARY[problem.optimizer_name]),
        }
    return found, results


def deep():
    """Repair, search and train two networks of 1,000 layers for an epoch, with nothing set by hand."""
    rows = []
    for name in ("mlp-1000", "highway-1000"):
        run = skipscope.train(name, "mnist", lr="auto", repair=True, epochs=1, snapshots=0)
        print(*run.notes, sep="\n", file=sys.stderr, flush=True)
        rows.append([name, f"{run.recipe.lr:g}", f"{run.metrics['top1']:.1%}"])
    print_table(["Network", "Rate", "Test accuracy"], rows)


def compare(half, peers):
    columns, steps = defaultdict(list), []
    for problem in population(half):
        found, results = regrets(problem, peers)
        steps.append(1 + len(found.range_test) + sum(len(each.losses) for each in found.trials))
        for name, value in results.items():
            columns[name].append(value)
        figures = " ".join(f"{value:5.2f}" for value in results.values())
        print(f"{figures} {found.lr or 0:7g} {best(problem)[0]:7.1g} {problem}", file=sys.stderr, flush=True)
    print_table(
        ["Rate", f"Regret of at most {NEAR}", f"Of {RUINED} or more", "Median regret"],
        [
            [
                name,
                f"{sum(each <= NEAR for each in values)} of {len(values)}",
                str(sum(each >= RUINED for each in values)),
                f"{median(values):.3f}",
            ]
            for name, values in columns.items()
        ],
    )
    print(f"A search takes {median(steps):.0f} steps at the median, and {max(steps)} at most.")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rates", description=__doc__)
    parser.add_argument("--half", choices=HALVES, default="unseen")
    parser.add_argument("--no-peers", action="store_true", help="train only at the advised rate")
    parser.add_argument("--deep", action="store_true", help="train two networks of 1,000 layers instead")
    options = parser.parse_args()
    use_one_thread()
    warnings.simplefilter("ignore")
    if options.deep:
        return deep()
    return compare(options.half, not options.no_peers)


if __name__ == "__main__":
    main()
