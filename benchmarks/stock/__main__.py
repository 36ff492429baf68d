"""The verdict, its cost and the theory's error on stock models, all of which are known to train.

A cost is CPU time on one thread, in bare forward and backward passes of the same model and batch.
"""

import argparse
import copy
import importlib
import math
import sys
import time
import warnings
from collections import Counter
from dataclasses import dataclass
from statistics import fmean, median

import numpy as np
import torch

import skipscope
from benchmarks import PARTS
from benchmarks.output import print_table
from benchmarks.stock import cases
from skipscope.capture import Batch
from skipscope.capture.outputs import tensors_in

SHORTEST_PASS = 0.02
"""In seconds. The costs of faster models are not counted."""


@dataclass
class Result:
    verdict: str
    codes: list
    bare: float = 0.0
    costs: tuple = ()
    """Without the theory, and with it."""
    errors: tuple = ()
    """In degrees, of the rows that are not marked as unreliable or measured."""
    marked: float = 0.0
    """The fraction of rows that are."""

    def __str__(self):
        costs = " ".join(f"{cost:5.1f}" for cost in self.costs)
        errors = f"{fmean(self.errors):4.1f}° {max(self.errors):4.1f}°" if self.errors else " " * 11
        codes = " ".join(self.codes)
        return f"{self.bare * 1000:4.0f} ms {costs}  {errors} {self.marked:4.0%}  {self.verdict} {codes}"


def built(case, seed=0):
    importlib.import_module(case.library)
    torch.manual_seed(seed)
    np.random.seed(seed)
    return case.factory(), case.inputs()


def bare_pass(model, batch):
    outputs = [each for _, each in tensors_in(model(*batch.args, **batch.kwargs)) if each.requires_grad]
    losses = [each for each in outputs if not each.ndim]
    sum(losses or [outputs[0].square().mean()]).backward(retain_graph=True)  # for noise drawn in advance
    model.zero_grad()


def timed(work, *arguments, **keywords):
    start = time.process_time()
    return work(*arguments, **keywords), time.process_time() - start


def angle_errors(diagnosis):
    """Of the rows that are neither marked as unreliable nor copied from the measurement."""
    if (predicted := diagnosis.predicted) is None:
        return []
    names = [row.name for row in predicted]
    rows = predicted.layers[: names.index(predicted.unreliable_from) if predicted.unreliable_from else None]
    rows = [row for row in rows if row.source not in ("measured", "unreliable")]
    return [math.degrees(abs(row.angle - diagnosis.measured[row.name].angle)) for row in rows]


def run(case, seed, theory):
    model, inputs = built(case, seed)
    weights = copy.deepcopy(model.state_dict())
    bare = min(timed(bare_pass, model, Batch.of(inputs))[1] for _ in range(3))
    model.load_state_dict(weights)
    runs = [timed(skipscope.diagnose, model, inputs, predict=each) for each in (False, True)[: 1 + theory]]
    diagnosis = runs[-1][0]
    errors = angle_errors(diagnosis)
    return Result(
        diagnosis.verdict or "unclear",
        [finding.code for finding in diagnosis.findings if finding.severity != "note"],
        bare,
        tuple(seconds / bare for _, seconds in runs),
        tuple(each for each in errors if not math.isnan(each)),
        1 - len(errors) / len(diagnosis.measured.layers) if theory else 0.0,
    )


def summary(results):
    verdicts = Counter(each.verdict for each in results)
    yield from ([f"Verdict: {verdict}", f"{count} of {len(results)}"] for verdict, count in verdicts.items())
    slow = [each.costs for each in results if each.bare >= SHORTEST_PASS]
    for name, costs in zip(("without theory", "with theory"), zip(*slow, strict=True), strict=False):
        yield [f"Cost {name}, of {len(costs)}", f"median {median(costs):.1f}, at most {max(costs):.1f}"]
    if means := [fmean(each.errors) for each in results if each.errors]:
        yield [
            "A model's mean error on unmarked rows",
            f"median {median(means):.2f}°, at most {max(means):.1f}°",
        ]
        yield ["The worst unmarked row", f"{max(max(each.errors, default=0) for each in results):.1f}°"]
        marked = [each.marked for each in results]
        yield ["A model's rows that are marked", f"median {median(marked):.0%}, mean {fmean(marked):.0%}"]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stock", description=__doc__)
    parser.add_argument("--part", choices=PARTS, default="held_out")
    parser.add_argument("--only", nargs="+", help="the names of some models, or of fields")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-predict", action="store_true", help="leave out the theory")
    parser.add_argument("--quiet", action="store_true", help="print only the totals")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    warm_up = torch.nn.TransformerEncoderLayer(8, 2, 8, activation="gelu", batch_first=True)
    skipscope.diagnose(warm_up, torch.randn(8, 4, 8), labels=torch.randint(8, (8, 4)))
    results = []
    for name, case in cases(options.part).items():
        if options.only and not {name, case.field} & set(options.only):
            continue
        try:
            results.append(run(case, options.seed, not options.no_predict))
        except Exception as error:
            results.append(Result("error", [repr(error)[:200]]))
        if not options.quiet:
            print(f"{name:28}{results[-1]}", file=sys.stderr, flush=True)
    print_table(["Figure", "Result"], list(summary(results)))


if __name__ == "__main__":
    main()
