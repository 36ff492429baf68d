"""Images per second of `skipscope.train`, beside a plain float32 loop with torchvision transforms.

Both train cifar-resnet20 with the paper's recipe, at full resolution, on random 32×32 images. Each is timed
over whole steps, loading included, after a few to warm up, and the best of the rounds counts.

    python -m benchmarks.training
"""

import argparse
import time

import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

import skipscope
from benchmarks.output import print_table

BATCH, WARM_UP = 128, 3


class Pictures(Dataset):
    """Serves arrays as torchvision's CIFAR10 does."""

    def __init__(self, images, labels):
        self.images, self.labels = images.permute(0, 2, 3, 1).contiguous().numpy(), labels.tolist()
        self.transform = transforms.Compose(
            [
                transforms.RandomCrop(32, padding=4),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize([0.5] * 3, [0.25] * 3),
            ]
        )

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


def plain(images, labels, tick):
    model = skipscope.create_model("cifar-resnet20")
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=1e-4)
    for inputs, targets in DataLoader(Pictures(images, labels), BATCH, shuffle=True):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        tick()


def ours(**settings):
    def loop(images, labels, tick):
        skipscope.train(
            "cifar-resnet20",
            (images, labels),
            preset="cifar-paper",
            epochs=1,
            validation=0,
            snapshots=0,
            notify=lambda note: None,
            progress=lambda task, done, total: task.startswith("Epoch") and tick(),
            **settings,
        )

    return loop


def images_per_second(loop, steps, clock):
    count, ticks = BATCH * (WARM_UP + steps), []
    images = torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8)
    loop(images, torch.arange(count) % 10, lambda: ticks.append(clock()))
    assert len(ticks) == WARM_UP + steps, "both loops must take batches of the same size"
    return BATCH * steps / (ticks[-1] - ticks[WARM_UP - 1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, for a busy machine")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter

    loops = {
        "plain float32 loop": plain,
        "skipscope, float32": ours(precision="float32"),
        "skipscope": ours(),
    }
    rates = dict.fromkeys(loops, 0.0)
    for _ in range(arguments.rounds):
        for name, loop in loops.items():
            rates[name] = max(rates[name], images_per_second(loop, arguments.steps, clock))
    rows = [
        [name, f"{rate:.0f}", f"{rate / rates['plain float32 loop']:.2f}"] for name, rate in rates.items()
    ]
    print_table(["Loop", "Images per second", "Ratio"], rows)


if __name__ == "__main__":
    main()
