"""How many runs `watch` warns of before their loss shows a failure, beside three simple alarms."""

import argparse
import logging
import math
import sys
from collections import defaultdict
from statistics import median

import numpy as np
from torch.optim.optimizer import register_optimizer_step_post_hook

import skipscope
from benchmarks.instability import HALVES, is_healthy, onset, runs
from benchmarks.instability.labels import Curve
from benchmarks.output import print_table
from skipscope.watching.divergence import LossRise

FIRST = 36
"""No alarm sounds in the steps before this one."""
THRESHOLDS = {"Loss, 7σ spike": 7.0, "Loss, smoothed rise": 0.142, "Gradient norm": 113.0}
"""The first is published (arXiv 2501.00656). The others warn one healthy run of the tuning half."""


def spikes(values):
    """Each value, in standard deviations above the mean of the 1,000 before it."""
    windows = (values[max(step - 1000, 0) : step] for step in range(FIRST, len(values)))
    return [0.0] * FIRST + [
        (value - np.mean(each)) / np.std(each) for value, each in zip(values[FIRST:], windows, strict=True)
    ]


def jumps(values):
    """Each value, as a multiple of the median of the 100 before it."""
    return [0.0] * FIRST + [
        values[step] / median(values[max(step - 100, 0) : step]) for step in range(FIRST, len(values))
    ]


def scores(history):
    rises = list(map(LossRise().add, history.losses))
    found = spikes(history.losses), [0.0] * FIRST + rises[FIRST:], jumps(history.grad_norms)
    return dict(zip(THRESHOLDS, found, strict=True))


def fit():
    """The highest scores of the healthy runs. Each threshold lies just above the second."""
    highest = defaultdict(list)
    for run in runs("tuning").values():
        with skipscope.watch() as watch:
            history = run.train()
        if is_healthy(history.losses):
            found = {name: max(each) for name, each in scores(history).items()}
            for name, score in (found | {"watch": watch._loop.runs[0].divergence.highest_risk}).items():
                highest[name].append(score)
    rows = [[name, *(f"{score:.3g}" for score in sorted(each)[:-4:-1])] for name, each in highest.items()]
    print_table(["Alarm", "Highest", "Second", "Third"], rows)


def first_warnings(run):
    """The run's losses, and the step of each alarm's first warning, even one that is later withdrawn."""
    taken = []

    def note(record):  # the user is told some steps after the step that the finding names
        if record.levelno >= logging.WARNING:
            warned.append((len(taken) - 1, getattr(record, "step", 0)))

    log = logging.getLogger("skipscope.watch")
    log.filters, warned = [note], []  # which also silences it
    with register_optimizer_step_post_hook(lambda *_: taken.append(None)), skipscope.watch() as watch:
        history = run.train()
    told, named = min(warned, default=(math.inf, math.inf))
    steps = {"watch": told, "watch, by the step that it names": named}
    for name, values in scores(history).items():
        steps[name] = next(
            (step for step, each in enumerate(values) if not each <= THRESHOLDS[name]), math.inf
        )
    return history.losses, steps, watch.findings


def compare(half):
    leads, strict, alarms, by_family = (
        defaultdict(list),
        defaultdict(list),
        defaultdict(list),
        defaultdict(list),
    )
    for name, run in runs(half).items():
        losses, steps, findings = first_warnings(run)
        start = onset(losses)
        for alarm, step in steps.items():
            if start:
                leads[alarm].append(start - step)
                strict[alarm].append(Curve(losses).excursions()[0] - step)
            elif is_healthy(losses):
                alarms[alarm].append(step < math.inf)
        by_family[run.family] += [steps["watch"] < start] if start else []
        if half == "tuning":
            print(
                name,
                start,
                steps["watch"],
                *(each.message for each in findings[:1]),
                file=sys.stderr,
                flush=True,
            )
    print_table(
        [
            "Alarm",
            "Warned before the onset",
            "Median lead",
            "Before any excursion",
            "Warned at all",
            "Healthy runs warned",
        ],
        [
            [
                alarm,
                f"{sum(each > 0 for each in found)} of {len(found)}",
                f"{median([each for each in found if each > 0] or [0]):.0f} steps",
                str(sum(each > 0 for each in strict[alarm])),
                str(sum(map(math.isfinite, found))),
                f"{sum(alarms[alarm])} of {len(alarms[alarm])}",
            ]
            for alarm, found in leads.items()
        ],
    )
    families = (f"{family}: {sum(each)} of {len(each)}" for family, each in by_family.items())
    print(*families, sep="; ", file=sys.stderr)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.instability", description=__doc__)
    parser.add_argument("--half", choices=HALVES, default="unseen")
    parser.add_argument("--fit", action="store_true", help="find the thresholds on the tuning half")
    options = parser.parse_args()
    logging.getLogger("skipscope.watch").disabled = options.fit
    return fit() if options.fit else compare(options.half)


if __name__ == "__main__":
    main()
