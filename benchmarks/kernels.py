"""The NTK in float64, beside neural-tangents; the memory of a large matrix; Lee et al.'s MNIST accuracies.

python -m benchmarks.kernels speed --peer PYTHON     (docs/results.md says how to make that environment)
python -m benchmarks.kernels memory
python -m benchmarks.kernels mnist
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

import skipscope
from benchmarks.kernel_networks import conv, dense, mlp, residual
from benchmarks.output import print_table
from skipscope.data import load_data

WIDTH = 256
CLOCKS = {"wall": time.perf_counter, "processor": time.process_time}


def residual_network(bias):
    blocks = [
        residual(dense(WIDTH, WIDTH, bias_std=bias), nn.ReLU(), dense(WIDTH, WIDTH, 1)) for _ in range(100)
    ]
    return nn.Sequential(dense(784, WIDTH, 1), *blocks, dense(WIDTH, 1, 1))


def convolutional():
    layers = [
        each
        for fan_in in (3, 64, 64, 64, 64)
        for each in (conv(fan_in, 64, bias_std=0.1, padding=1), nn.ReLU())
    ]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), dense(64, 1, 1, 0.1))


CASES = {
    "relu": ("ReLU, depth 100", (2000, 784), lambda: mlp(784, 100, width=WIDTH)),
    "biases": ("ReLU with biases, depth 100", (2000, 784), lambda: mlp(784, 100, width=WIDTH, bias_std=0.3)),
    "residual": ("Residual, 100 blocks", (2000, 784), lambda: residual_network(0.0)),
    "residual-biases": ("Residual with biases, 100 blocks", (2000, 784), lambda: residual_network(0.3)),
    "tanh": (
        "tanh, depth 10",
        (500, 784),
        lambda: mlp(784, 10, width=WIDTH, weight_std=1.2, bias_std=0.1, activation=nn.Tanh),
    ),
    "convolutional": ("5 convolutions, global pooling", (16, 3, 16, 16), convolutional),
}


def timed(clock, name, calls):
    """The seconds of each call, the inputs and the result."""
    torch.manual_seed(0)
    model, x, seconds = CASES[name][2](), torch.randn(CASES[name][1], dtype=torch.float64), []
    for _ in range(calls):
        start = CLOCKS[clock]()
        result = skipscope.kernel(model, x, kind="ntk", parameterization="ntk")
        seconds.append(CLOCKS[clock]() - start)
    return seconds, x.numpy(), result.numpy()


def first_call(clock, name, **environment):
    """In a new process, with the import of the kernels' package."""
    code = f"from benchmarks.kernels import timed; print(timed({clock!r}, {name!r}, 1)[0][0])"
    return float(subprocess.check_output([sys.executable, "-c", code], env=os.environ | environment))


def speed(peer, clock, names):
    own = {name: timed(clock, name, 4) for name in names}
    with tempfile.TemporaryDirectory() as folder:
        for name, (_, x, _) in own.items():
            np.save(f"{folder}/{name}.npy", x)
        script = Path(__file__).with_name("kernels_peer.py")
        lines = subprocess.check_output(
            [peer, "-P", "-Wignore", script, folder, *names], text=True
        ).splitlines()
        rows = []
        for name, line in zip(names, lines, strict=True):
            (seconds, _, result), (_, warm) = own[name], (each[clock] for each in json.loads(line))
            difference = np.abs(np.load(f"{folder}/{name}-peer.npy") - result).max() / result.max()
            ours = float(np.median(seconds[1:]))
            rows.append(
                [CASES[name][0], f"{ours:.2f} s", f"{warm:.1f} s", f"{warm / ours:.1f}", f"{difference:.0e}"]
            )
        cold, cached = (first_call(clock, names[0], NUMBA_CACHE_DIR=folder) for _ in range(2))
    print_table(["Network", "skipscope", "neural-tangents", "Ratio", "Largest difference"], rows)
    print(f"skipscope's first call takes {cached:.1f} s in a new process, and {cold:.1f} s after installing.")


def memory():
    def peak():
        return (
            resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            * (1 if sys.platform == "darwin" else 1024)
            / 1e9
        )

    model, x = mlp(784, 10, width=WIDTH, bias_std=0.3), torch.randn(20_000, 784)
    before, start = peak(), time.perf_counter()
    output = skipscope.kernel(model, x, kind="ntk").nbytes / 1e9
    print(
        f"The NTK of 20,000 inputs takes {time.perf_counter() - start:.0f} s and fills {output:.2f} GB. The "
        f"process peaks {peak() - output:.2f} GB above that, and held {before:.2f} GB before the call."
    )


def mnist():
    def standardised(split):
        images = split.inputs.flatten(1).double()
        return (images - images.mean(1, keepdim=True)) / images.std(1, keepdim=True), split.labels

    data = load_data("mnist")
    test = standardised(data.test)
    rows = []
    for each, depth, weight, bias, published, draws in (
        (100, 20, 1.45, 0.28, 92.79, 5),
        (1000, 7, 0.61, 0.07, 97.65, 1),
    ):
        method = skipscope.KernelClassifier(mlp(784, depth, weight_std=weight**0.5, bias_std=bias**0.5))
        firsts = torch.cat([(data.train.labels == digit).nonzero()[:each, 0] for digit in range(10)])
        subsets = [data.train.subset(firsts), *(data.few_labels(each, seed=n).train for n in range(draws))]
        first, *drawn = (f"{method.fit(*standardised(subset)).score(*test):.2%}" for subset in subsets)
        rows.append([f"{10 * each:,}", f"{published}%", first, ", ".join(drawn)])
    print_table(["Labels", "Lee et al.", "The first of each class", "Random subsets"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", choices=["speed", "memory", "mnist"], nargs="?", default="speed")
    parser.add_argument("--peer", metavar="PYTHON", help="an interpreter that has neural-tangents")
    parser.add_argument("--clock", choices=CLOCKS, default="wall")
    parser.add_argument("--only", choices=CASES, nargs="+", default=list(CASES))
    options = parser.parse_args()
    if options.table != "speed":
        {"memory": memory, "mnist": mnist}[options.table]()
    elif options.peer:
        speed(options.peer, options.clock, options.only)
    else:
        parser.error("speed needs --peer")


if __name__ == "__main__":
    main()
