"""Does a repaired network train, and what does the repair cost?

python -m benchmarks.repair          the sick networks: as written, He, LSUV, AnyInit and repaired
python -m benchmarks.repair cost     the time of a repair over that of a diagnosis without the theory
python -m benchmarks.repair deep     two networks of 1,000 layers, trained on MNIST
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


DEEP = {
    "relu_1000": (lambda: plain(1000), 3e-5),
    "highway_1000": (lambda: classifier(*(Highway(0.0) for _ in range(1000))), 1e-3),
}
"""Networks of width 64, with Adam's learning rate."""


def costs():
    networks = SICK | {name: factory for name, (factory, _) in DEEP.items()}
    skipscope.repair(SICK["dead_layer"](), batch())  # loads and compiles, outside the timing
    ratios = []
    for factory in networks.values():
        torch.manual_seed(0)
        model = factory()
        diagnosis = seconds(partial(skipscope.diagnose, predict=False), model)
        ratios.append(seconds(skipscope.repair, model) / diagnosis)
    print(
        f"On these {len(ratios)} networks, a repair takes {median(ratios):.1f} times as long as a diagnosis "
        f"without the theory at the median, and {max(ratios):.1f} times at most."
    )


def seconds(work, model):
    start = time.process_time()
    work(model, batch())
    return time.process_time() - start


@torch.no_grad()
def accuracy(model, images, labels):
    return (model.eval()(images).argmax(1) == labels).float().mean().item()


def train_deep(factory, rate, *, held_out=4000, goal=0.92, most_steps=2000):
    """Train until `goal` is met on held-out training images, and only then look at the test set."""
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    model = factory()
    skipscope.repair(model, batch())
    order = torch.randperm(60_000)  # the file's last images are easier than most
    images, labels = (each[order] for each in mnist("train"))
    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
    for step in range(1, most_steps + 1):
        chosen = torch.randint(len(images) - held_out, (128,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model.train()(images[chosen]), labels[chosen]).backward()
        optimizer.step()
        if step % 50 == 0:
            score = accuracy(model, images[-held_out:], labels[-held_out:])
            print(f"step {step}: {score:.1%} on held-out images", file=sys.stderr)
            if score >= goal:
                break
    return [step, accuracy(model, *mnist("t10k"))]


def deep():
    rows = []
    for name, (factory, rate) in DEEP.items():
        steps, score = remembered(name, partial(train_deep, factory, rate))
        rows.append([name, f"{rate:g}", str(steps), f"{score:.1%}"])
    print_table(["Network", "Learning rate", "Steps", "Test accuracy"], rows)


if __name__ == "__main__":
    tables = {"cures": cures, "cost": costs, "deep": deep}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", nargs="?", choices=tables, default="cures")
    torch.set_num_threads(1)
    tables[parser.parse_args().table]()
