"""Does a repaired network train, and what does the repair cost?

    python -m benchmarks.repair          the sick networks: as written, He, LSUV, AnyInit and repaired
    python -m benchmarks.repair cost     the time of a repair over the time of a diagnosis
    python -m benchmarks.repair deep     two networks of 1,000 layers, trained on MNIST

Each finished training run is kept in runs/repair.json, so a stopped benchmark resumes. Delete the file to
start afresh.
"""

import argparse
import json
import sys
import time
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from torch import nn

import skipscope
from benchmarks.cases import SICK, Highway, classifier, plain
from benchmarks.trial import PASS_MARK, mnist, trial
from skipscope.files import atomic

RESULTS = Path("runs/repair.json")
SEEDS = (0, 1, 2)


def remembered(key, compute):
    """The stored result under `key`, computed and stored first if there is none."""

    def stored():
        return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}

    if key not in stored():
        result = compute()
        with atomic(RESULTS) as scratch:
            scratch.write_text(json.dumps(stored() | {key: result}, indent=1))
    return stored()[key]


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


def print_table(header, rows):
    for row in chain([header, ["---"] * len(header)], rows):
        print("|", " | ".join(row), "|", flush=True)


def cures():
    scores = {
        name: [
            remembered(f"{name}/{column}", partial(accuracy_after, initialise, factory, seed))
            for column, (initialise, seed) in COLUMNS.items()
        ]
        for name, factory in SICK.items()
    }
    passed = [sum(score >= PASS_MARK for score in column) for column in zip(*scores.values(), strict=True)]
    rows = [[name, *(f"{score:.1%}" for score in row)] for name, row in scores.items()]
    print_table(["Network", *COLUMNS], [*rows, ["Pass", *(f"{n} of {len(SICK)}" for n in passed)]])


DEEP = {
    "relu_1000": (lambda: plain(1000), 3e-5),
    "highway_1000": (lambda: classifier(*(Highway(0.0) for _ in range(1000))), 1e-3),
}
"""Networks of width 64, with Adam's learning rate."""


def costs():
    networks = SICK | {name: factory for name, (factory, _) in DEEP.items()}
    skipscope.repair(SICK["dead_layer"](), batch())  # loads and compiles, outside the timing
    rows = []
    for name, factory in networks.items():
        torch.manual_seed(0)
        model = factory()
        diagnosis, repair = (seconds(work, model) for work in (skipscope.diagnose, skipscope.repair))
        rows.append([name, f"{diagnosis:.2f}", f"{repair:.2f}", f"{repair / diagnosis:.1f}"])
    print_table(["Network", "Diagnosis (s)", "Repair (s)", "Ratio"], rows)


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
    result = skipscope.repair(model, batch())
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
    return [result.before.verdict, result.after.verdict, step, accuracy(model, *mnist("t10k"))]


def deep():
    rows = []
    for name, (factory, rate) in DEEP.items():
        before, after, steps, score = remembered(name, partial(train_deep, factory, rate))
        rows.append([name, before, after, f"{rate:g}", str(steps), f"{score:.1%}"])
    print_table(["Network", "Before", "After", "Learning rate", "Steps", "Test accuracy"], rows)


if __name__ == "__main__":
    tables = {"cures": cures, "cost": costs, "deep": deep}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", nargs="?", choices=tables, default="cures")
    torch.set_num_threads(1)
    tables[parser.parse_args().table]()
