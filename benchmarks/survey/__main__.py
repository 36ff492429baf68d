"""How often the verdict foretells the trial, beside three simple rules that are tuned on the same networks.

A verdict is right if it is "healthy" and the network passes, or anything else and the network fails. So
"at_risk" counts as foretelling failure. With --cure, the unseen half's failing networks are instead repaired
and put through the trial again, which takes about six minutes.
"""

import argparse
import math
import sys
from collections import Counter
from dataclasses import dataclass
from itertools import combinations, pairwise

import torch

import skipscope
from benchmarks.outcomes import accuracies, failing
from benchmarks.population import population
from benchmarks.trial import PASS_MARK, mnist, trial

BATCH = 64
CLEAR = 0.05
"""Accuracies this near the pass mark are called close, and the others clear."""


@dataclass(frozen=True)
class Case:
    """One network's accuracy in the trial, and what was known of it beforehand."""

    name: str
    accuracy: float
    verdict: str
    codes: tuple[str, ...]
    measures: dict[str, float]

    @property
    def passes(self):
        return self.accuracy >= PASS_MARK


def batch():
    images, labels = mnist("train")
    return images[:BATCH].clone(), labels[:BATCH]


def examined(network, accuracy):
    images, labels = batch()
    torch.manual_seed(0)
    diagnosis = skipscope.diagnose(network(), images, labels=labels, predict=False)
    layers = [row for row in diagnosis.measured.layers if row.op in ("linear", "conv2d")]
    measures = {
        "gradient-norm ratio": log(layers[0].grad_rms) - log(layers[-1].grad_rms),
        "activation scale": log(layers[-1].rms),
        "depth": len(layers),
    }
    codes = tuple(finding.code for finding in diagnosis.findings)
    return Case(str(network), accuracy, diagnosis.verdict, codes, measures)


def log(value):
    return 99 if math.isnan(value) else math.log10(min(max(value, 1e-99), 1e99))


def tuned(measure, cases):
    """The best rule of the form "it passes if the measure lies between two limits"."""
    values = sorted({case.measures[measure] for case in cases})
    limits = [-math.inf, *((a + b) / 2 for a, b in pairwise(values)), math.inf]
    rules = [
        lambda case, low=low, high=high: low < case.measures[measure] < high
        for low, high in combinations(limits, 2)
    ]
    return max(rules, key=lambda rule: right(rule, cases))


def right(rule, cases):
    return sum(rule(case) == case.passes for case in cases)


def share(count, total):
    return f"{count}/{total} = {count / total:.1%}"


def cure():
    """Repair each failing network of the unseen half, and try it again."""
    known, networks, cured = accuracies(), failing("unseen"), 0
    for network in networks:
        model = network()
        torch.manual_seed(network.index)
        result = skipscope.repair(model, batch()[0])
        accuracy = trial(model) if result.applied else known[str(network)]
        cured += accuracy >= PASS_MARK
        change = f"{result.before.verdict} {known[str(network)]:.0%} to {result.after.verdict} {accuracy:.0%}"
        print(f"{network}: {change}", file=sys.stderr, flush=True)
    print(f"Cured by repair: {share(cured, len(networks))}")


def verdicts():
    known = accuracies()
    tuning, unseen = (
        [examined(network, known[str(network)]) for network in population(half)]
        for half in ("tuning", "unseen")
    )
    clear = [case for case in unseen if abs(case.accuracy - PASS_MARK) > CLEAR]
    rules = {"skipscope": lambda case: case.verdict == "healthy"}
    rules |= {measure: tuned(measure, tuning) for measure in tuning[0].measures}
    print(f"{'Right verdicts':22}{'tuning half':18}{'unseen half':18}unseen, clear outcomes")
    for name, rule in rules.items():
        scores = (share(right(rule, cases), len(cases)) for cases in (tuning, unseen, clear))
        print(f"{name:22}" + "".join(f"{score:18}" for score in scores))
    counts = Counter((case.verdict, case.passes) for case in unseen)
    for verdict in ("healthy", "at_risk", "failing"):
        print(f"Unseen and called {verdict}: {counts[verdict, True]} pass, {counts[verdict, False]} fail")
    for case in unseen:
        if rules["skipscope"](case) != case.passes:
            print(f"Wrong: {case.name}: {case.verdict} {case.codes}, {case.accuracy:.1%}", file=sys.stderr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cure", action="store_true", help="run the repairs instead of the verdicts")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    cure() if parser.parse_args().cure else verdicts()
