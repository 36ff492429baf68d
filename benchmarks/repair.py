"""Does a repaired network train, and what does the repair cost?

python -m benchmarks.repair          the sick networks: as written, He, LSUV, AnyInit and repaired
python -m benchmarks.repair cost     the time of a repair over that of a diagnosis without the theory
"""

import argparse
import sys
import time
from functools import partial
from statistics import median

import torch
from torch import nn

import skipscope
from benchmarks.cache import remembered
from benchmarks.cases import SICK, Highway, classifier, plain
from benchmarks.output import print_table
from benchmarks.trial import PASS_MARK, mnist, trial

SEEDS = (0, 1, 2)


def batch():
    return mnist("train")[0][:64]


def as_written(model, inputs, seed):
    pass


def he(model, inputs, seed):
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
            nn.init.zeros_(layer.bias)


def with_lsuv(model, inputs, seed):
    import lsuv

    lsuv.lsuv_with_singlebatch(model, inputs, verbose=False)


def with_anyinit(model, inputs, seed):
    import anyinit

    anyinit.initialize(model, "empirical", inputs, seed=seed)


def repaired(model, inputs, seed):
    skipscope.repair(model, inputs, seed=seed)


PEERS = {"He": he, "LSUV": with_lsuv, "AnyInit": with_anyinit}
COLUMNS = {
    "As written": (as_written, 0),
    **{name: (peer, 0) for name, peer in PEERS.items()},
    **{f"Repaired, seed {seed}": (repaired, seed) for seed in SEEDS},
}


def accuracy_after(initialise, factory, seed):
    torch.manual_seed(seed)
    model = factory()
    initialise(model, batch(), seed)
    return trial(model)


def cures():
    scores = {
        name: [
            remembered(f"{name}/{column}", partial(accuracy_after, initialise, factory, seed))
            for column, (initialise, seed) in COLUMNS.items()
        ]
        for name, factory in SICK.items()
    }
    columns = dict(zip(COLUMNS, zip(*scores.values(), strict=True), strict=True))
    print_table(
        ["Weights", "Networks that pass", "Lowest accuracy"],
        [
            [name, f"{sum(each >= PASS_MARK for each in column)} of {len(SICK)}", f"{min(column):.1%}"]
            for name, column in columns.items()
        ],
    )
    for name, row in scores.items():
        print(name, *(f"{score:.1%}" for score in row), file=sys.stderr)


DEEP = (partial(plain, 1000), lambda: classifier(*(Highway(0.0) for _ in range(1000))))


def costs():
    skipscope.repair(SICK["dead_layer"](), batch())  # loads and compiles, outside the timing
    ratios = []
    for factory in (*SICK.values(), *DEEP):
        torch.manual_seed(0)
        model = factory()
        diagnosis = seconds(partial(skipscope.diagnose, predict=False), model)
        ratios.append(seconds(skipscope.repair, model) / diagnosis)
    print(
        f"On these networks and two of 1,000 layers, a repair takes {median(ratios):.1f} times as long as a "
        f"diagnosis without the theory at the median, and {max(ratios):.1f} times at most."
    )


def seconds(work, model):
    start = time.process_time()
    work(model, batch())
    return time.process_time() - start


if __name__ == "__main__":
    tables = {"cures": cures, "cost": costs}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", nargs="?", choices=tables, default="cures")
    torch.set_num_threads(1)
    tables[parser.parse_args().table]()
