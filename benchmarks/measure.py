"""What `measure`, `diagnose` and `without_weights` cost: `python -m benchmarks.measure [--only WORD]`.

Each case runs in a fresh interpreter, so that its peak memory is its own. torchlens refuses a worker process.
"""

import argparse
import importlib.util
import json
import resource
import subprocess
import sys
import time
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.output import print_table
from skipscope import create_model, diagnose, measure
from skipscope.capture import Batch, preserved, record, without_weights


def bare(model, images, labels):
    F.cross_entropy(model(images), labels).backward()


def measured(model, images, labels):
    measure(model, images, labels=labels)


def diagnosed(model, images, labels):
    diagnose(model, images, labels=labels)


def traced(model, images, labels):
    import torchlens

    torchlens.trace(model, images)


def resnet(run, batch, size=224, repeats=1):
    from torchvision.models import resnet50

    model = resnet50()
    run(model, torch.randn(2, 3, 32, 32), torch.arange(2))
    images, labels = torch.randn(batch, 3, size, size), torch.arange(batch)
    return lambda: [run(model, images, labels) for _ in range(repeats)]


def with_adam(tried):
    """The weights and Adam's state take 0.75 GiB together. A step has already been taken."""
    model = nn.Sequential(*(each for _ in range(16) for each in (nn.Linear(2048, 2048), nn.ReLU())))
    inputs, labels, optimizer = torch.randn(64, 2048), torch.arange(64), torch.optim.Adam(model.parameters())

    def step():
        bare(model, inputs, labels)
        optimizer.step()
        optimizer.zero_grad()

    diagnose(nn.Linear(2048, 64), inputs, labels=labels, predict=False)
    step()
    return (
        partial(diagnose, model, inputs, labels=labels, optimizer=optimizer, predict=False) if tried else step
    )


def deep(blocks):
    model = create_model(f"residual-bn-{blocks}", in_features=64, width=128)
    measure(nn.Linear(64, 2), torch.randn(32, 64))
    return partial(measure, model, torch.randn(32, 64))


def record_without_weights(factory, inputs):
    model = without_weights(factory)
    with preserved(model):
        record(model, Batch.of(inputs))


def weightless_dense():
    def factory(depth):
        return nn.Sequential(*(each for _ in range(depth) for each in (nn.Linear(1024, 1024), nn.ReLU())))

    inputs = torch.randn(64, 1024)
    record_without_weights(partial(factory, 2), inputs)
    return partial(record_without_weights, partial(factory, 1000), inputs)


def weightless_language_model(family, **sizes):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(family, hidden_size=4096, num_attention_heads=32, **sizes)
    factory = partial(AutoModelForCausalLM.from_config, config)
    return partial(record_without_weights, factory, torch.randint(30_000, (8, 128)))


def weightless_encoder():
    def factory():
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(4096, 32, 16384, batch_first=True), 50)

    return partial(record_without_weights, factory, torch.randn(8, 128, 4096))


def cost(prepare):
    """Seconds on the clock, seconds of CPU time, and the process's peak memory in GiB."""
    work = prepare()
    clock, cpu = time.perf_counter(), time.process_time()
    work()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return time.perf_counter() - clock, time.process_time() - cpu, peak


def groups(batch):
    """Each group's cases. Ratios are to the first case of a group that has a baseline."""
    passes = {"forward and backward": bare, "measure": measured}
    yield (
        True,
        {
            f"16 small images, 5 times: {name}": partial(resnet, run, 16, 128, 5)
            for name, run in passes.items()
        },
    )
    passes["diagnose"] = diagnosed
    if importlib.util.find_spec("torchlens"):
        passes["torchlens, forward only"] = traced
    yield (
        True,
        {f"ResNet-50, batch {batch}: {name}": partial(resnet, run, batch) for name, run in passes.items()},
    )
    yield True, {"Adam: one step": partial(with_adam, False), "Adam: diagnose": partial(with_adam, True)}
    yield True, {f"{blocks:,} residual blocks: measure": partial(deep, blocks) for blocks in (100, 300, 1000)}
    yield (
        False,
        {
            "No weights: 1,000 dense layers": weightless_dense,
            "No weights: Llama, 10.0 billion": partial(
                weightless_language_model, "llama", num_hidden_layers=48
            ),
            "No weights: GPT-2, 10.3 billion": partial(
                weightless_language_model, "gpt2", num_hidden_layers=50
            ),
            "No weights: encoder, 10.1 billion": weightless_encoder,
        },
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--only", nargs="+", default=[""], help="run the cases whose name holds one of these")
    parser.add_argument("--case", help="run the case of this very name, and print its figures as JSON")
    options = parser.parse_args()
    if options.case:
        prepare = next(cases[options.case] for _, cases in groups(options.batch) if options.case in cases)
        print(json.dumps(cost(prepare)))
        return
    rows = []
    command = [sys.executable, "-m", "benchmarks.measure", "--batch", str(options.batch), "--case"]
    for compared, cases in groups(options.batch):
        baseline = None
        for name in cases:
            if any(word in name for word in options.only):
                figures = json.loads(subprocess.check_output([*command, name]).splitlines()[-1])
                print(name, *figures, file=sys.stderr)
                baseline = baseline or figures
                seconds, _, peak = figures
                ratios = (
                    [f"{seconds / baseline[0]:.2f}", f"{peak / baseline[2]:.2f}"] if compared else ["", ""]
                )
                rows.append([name, f"{seconds:.1f}", f"{peak:.2f}", *ratios])
    print_table(["Case", "Seconds", "Peak GiB", "Time ratio", "Memory ratio"], rows)


if __name__ == "__main__":
    main()
