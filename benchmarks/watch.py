"""The CPU time and the memory of a watched run, beside the same run unwatched. Each has a process of its own.

The time counts all that the watch adds, with skipscope's import and the writing of its files.
"""

import argparse
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from multiprocessing import get_context

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.output import print_table


def dense():
    layers = [each for _ in range(4) for each in (nn.Linear(640, 640), nn.ReLU())]
    return nn.Sequential(nn.Linear(32, 640), *layers, nn.Linear(640, 4)), (128, 32)


def convolutional():
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()

    body = *block(3, 16), *block(16, 16), nn.MaxPool2d(2), *block(16, 32), *block(32, 32), nn.MaxPool2d(2)
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(32 * 36, 4)), (64, 3, 24, 24)


def transformer():
    blocks = [
        nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True, norm_first=True) for _ in range(4)
    ]
    return nn.Sequential(nn.Linear(8, 64), *blocks, nn.Flatten(), nn.Linear(64 * 16, 4)), (80, 16, 8)


def tiny():
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4)), (8, 8)


def run(build, steps, watched):
    """The seconds, the peak memory in MiB and the page's size in kB."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, shape = build()
    optimizer, directions = torch.optim.AdamW(model.parameters(), 5e-4), torch.randn(4, *shape[1:])
    with tempfile.TemporaryDirectory() as folder:
        began, context = time.process_time(), nullcontext()
        if watched:
            import skipscope

            context = skipscope.watch(out=folder)
        with context as watch:
            for _ in range(steps):
                labels = torch.randint(4, shape[:1])
                optimizer.zero_grad()
                F.cross_entropy(model(torch.randn(shape) + directions[labels] / 2), labels).backward()
                optimizer.step()
        seconds = time.process_time() - began
    assert not watched or watch.report.checked
    return (
        seconds,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        len(watch.report.to_html()) / 1e3 if watched else 0,
    )


def side_by_side(*runs):
    """Each run has a core, so whatever slows the machine slows them alike."""
    # Otherwise glibc's page faults vary between processes by more than the watch costs.
    os.environ.update(MALLOC_TRIM_THRESHOLD_="4000000000", MALLOC_MMAP_THRESHOLD_="32000000")
    with ProcessPoolExecutor(len(runs), mp_context=get_context("spawn")) as pool:
        return [each.result() for each in [pool.submit(run, *arguments) for arguments in runs]]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.watch", description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="the fastest of so many runs counts")
    parser.add_argument("--long", action="store_true", help="give the memory over a million steps instead")
    options = parser.parse_args()
    if options.long:
        lengths = (10**4, 10**6)
        results = side_by_side(*((tiny, steps, True) for steps in lengths))
        rows = [
            [f"{n:,}", *(f"{each:.0f}" for each in got[1:])] for n, got in zip(lengths, results, strict=True)
        ]
        return print_table(["Steps", "Peak memory, MiB", "Page, kB"], rows)
    rows = []
    for build in (dense, convolutional, transformer):
        added = []
        for steps in (400, 1000):
            pairs = [
                side_by_side((build, steps, False), (build, steps, True)) for _ in range(options.repeats)
            ]
            plain, watched = (min(each[0] for each in side) for side in zip(*pairs, strict=True))
            added.append(f"{watched / plain - 1:.1%}")
        rows.append([build.__name__, f"{1000 * plain / steps:.0f} ms", *added])
    return print_table(["Network", "A step", "Time added to 400 steps", "To 1,000 steps"], rows)


if __name__ == "__main__":
    main()
