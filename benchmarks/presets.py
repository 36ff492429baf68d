"""The test accuracy of the two fast presets, beside the papers'. A stopped run resumes."""

import skipscope
from benchmarks.cache import ROOT, version
from benchmarks.output import print_table

RUNS = {
    "cifar-fast": ("cifar-resnet20", "cifar10", "91.25%"),
    "mnist-fast": ("mnist-highway10", "mnist", "99.43%"),
}


def rows():
    for preset, (model, data, published) in RUNS.items():
        out = ROOT / "runs" / "benchmarks" / version() / preset
        last = skipscope.train(model, data, preset=preset, out=out, resume=True).metrics
        yield [model, preset, f"{last['top1']:.2%}", published, f"{last['seconds'] / 60:.0f}"]


if __name__ == "__main__":
    print_table(["Network", "Preset", "Test accuracy", "The paper's", "Minutes"], rows())
