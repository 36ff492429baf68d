"""What a watch adds to a run: CPU time, operators, Python calls and memory.

The watched and the unwatched run each have a process. They take turns every few steps, so that whatever slows
the machine slows them alike. The start counts skipscope's import, and both parts the writing of its files.
"""

import argparse
import os
import resource
import sys
import tempfile
import time
from contextlib import ExitStack
from multiprocessing import get_context
from statistics import median

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.output import print_table

START, TURN, STRETCH = 40, 10, 100
"""The steps that count as the start, those of one turn, and those in which everything happens once."""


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


def small_convolutional():
    model, shape = convolutional()
    return model, (32, *shape[1:])


def large():
    """Too large to be copied."""
    layers = [each for _ in range(4) for each in (nn.Linear(2048, 2048), nn.ReLU())]
    return nn.Sequential(nn.Linear(32, 2048), *layers, nn.Linear(2048, 4)), (32, 32)


def wide(width):
    layers = [each for _ in range(2) for each in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(nn.Linear(32, width), *layers, nn.Linear(width, 4)), (64, 32)


def largest_with_trials():
    return wide(1680)


def largest_copied():
    return wide(2470)


def tiny():
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4)), (8, 8)


class Run:
    def __init__(self, build, watched, rate):
        torch.set_num_threads(1)
        torch.manual_seed(0)
        self.model, self.shape = build()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), rate)
        self.directions, self.stack, self.is_watched = torch.randn(4, *self.shape[1:]), ExitStack(), watched

    def begin(self):
        began = time.process_time()
        if self.is_watched:
            import skipscope

            folder = self.stack.enter_context(tempfile.TemporaryDirectory())
            self.watch = self.stack.enter_context(skipscope.watch(out=folder))
        return time.process_time() - began

    def seconds(self, steps):
        began = time.process_time()
        for _ in range(steps):
            labels = torch.randint(4, self.shape[:1])
            inputs = torch.randn(self.shape) + self.directions[labels] / 2
            self.optimizer.zero_grad()
            F.cross_entropy(self.model(inputs), labels).backward()
            self.optimizer.step()
        return time.process_time() - began

    def operators(self, steps):
        with torch.autograd.profiler.profile() as profile:
            self.seconds(steps)
        events = [each for each in profile.function_events if each.name.startswith("aten::")]
        return sum(not (each.cpu_parent and each.cpu_parent.name.startswith("aten::")) for each in events)

    def python_calls(self, steps):
        calls = 0

        def count(frame, event, argument):
            nonlocal calls
            calls += event == "call"

        sys.setprofile(count)
        self.seconds(steps)
        sys.setprofile(None)
        return calls

    def peak_mib(self):
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    def end(self):
        """The verdict, and the page's size in kB."""
        self.stack.close()
        return (self.watch.verdict, len(self.watch.report.to_html()) / 1e3) if self.is_watched else None


def serve(pipe, *arguments):
    run = Run(*arguments)
    while request := pipe.recv():
        pipe.send(getattr(run, request[0])(*request[1:]))


class Pair:
    """The unwatched and the watched run."""

    def __init__(self, build, rate=5e-4):
        # Otherwise glibc's page faults vary between processes by more than the watch costs.
        os.environ.update(MALLOC_TRIM_THRESHOLD_="4000000000", MALLOC_MMAP_THRESHOLD_="32000000")
        context, self.pipes, self.turn = get_context("spawn"), [], 1
        for watched in (False, True):
            ours, theirs = context.Pipe()
            context.Process(target=serve, args=(theirs, build, watched, rate), daemon=True).start()
            self.pipes.append(ours)

    def __call__(self, *request):
        """The run that goes second is a little slower, so they go first in turn."""
        self.turn = -self.turn
        return [(pipe.send(request), pipe.recv())[1] for pipe in self.pipes[:: self.turn]][:: self.turn]

    def seconds(self, steps):
        turns = [self("seconds", TURN) for _ in range(steps // TURN)]
        return [sum(each) for each in zip(*turns, strict=True)]

    def added(self, *request):
        alone, watched = self(*request)
        return watched - alone

    def end(self):
        result = self("end")[1]
        for pipe in self.pipes:
            pipe.send(None)
        return result


def cost(build, stretches):
    pair = Pair(build)
    imported, (alone, watched) = pair.added("begin"), pair.seconds(START)
    later = [pair.seconds(STRETCH) for _ in range(stretches)]
    step, memory = median(each[0] for each in later) / STRETCH, pair.added("peak_mib")
    operators = pair.added("operators", STRETCH)
    calls = min(pair.added("python_calls", STRETCH) for _ in range(2))  # one of them may write the page
    counts = operators / STRETCH, calls / STRETCH
    row = [f"{1000 * step:.0f} ms", f"{imported + watched - alone:.1f} s"]
    row += [
        f"{median(watched / alone - 1 for alone, watched in later):.1%}",
        *(f"{each:.0f}" for each in counts),
    ]
    assert pair.end()[0] == "healthy"
    return [build.__name__.replace("_", " "), *row, f"{memory:.0f} MiB"]


def failing(build):
    pair = Pair(build, rate=1e-9)
    imported, (alone, watched) = pair.added("begin"), pair.seconds(START)
    row = [
        f"{1000 * alone / START:.0f} ms",
        f"{imported + watched - alone:.1f} s",
        f"{pair.added('peak_mib'):.0f} MiB",
    ]
    assert pair.end()[0] != "healthy"
    return [build.__name__.replace("_", " "), *row]


def long_run():
    pair, rows, done = Pair(tiny), [], 0
    pair("begin")
    for steps in (10**4, 10**6):
        pair("seconds", steps - done)
        rows.append([f"{steps:,}", f"{pair.added('peak_mib'):.0f} MiB"])
        done = steps
    print_table(["Steps", "Memory added"], rows)
    print(f"The page then takes {pair.end()[1]:.0f} kB.")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.watch", description=__doc__)
    parser.add_argument(
        "--stretches", type=int, default=9, help=f"the median is over so many of {STRETCH} steps"
    )
    parser.add_argument("--long", action="store_true", help="give the memory over a million steps instead")
    options = parser.parse_args()
    if options.long:
        return long_run()
    networks = small_convolutional, dense, convolutional, transformer, large
    rows = [cost(each, options.stretches) for each in networks]
    later = "Later steps", "Operators a step", "Python calls a step"
    print_table(["Sound run", "A step", "The start", *later, "Peak memory"], rows)
    rows = [failing(each) for each in (transformer, largest_with_trials, largest_copied, large)]
    return print_table(["Failing run", "A step", "The start", "Peak memory"], rows)


if __name__ == "__main__":
    main()
