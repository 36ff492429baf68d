"""Fine-tuning ResNet-18 with the defaults on a few labels, beside logistic regression on its frozen features.

The defaults were chosen on other triples of classes: 2, 3, 4 and 5, 6, 7 of CIFAR-10, and 0, 2, 4 and
5, 7, 9 of Fashion-MNIST.
"""

import time
from dataclasses import replace

import torch
from sklearn.linear_model import LogisticRegression

import skipscope
from benchmarks.output import print_table
from skipscope.data import Tensors, load_data, prepare

WEIGHTS = "hf:timm/resnet18.a1_in1k"
CLASSES = {"cifar10": (0, 8, 9), "fashion-mnist": (1, 3, 6)}
TESTS_PER_CLASS = 150


def first_of(split, classes, count):
    inputs = torch.cat([split.inputs[split.labels == each][:count] for each in classes])
    return Tensors(inputs, torch.arange(len(classes)).repeat_interleave(count))


@torch.no_grad()
def features(split):
    loaded = skipscope.load_model("resnet18", weights=WEIGHTS)
    loaded.model.fc = torch.nn.Identity()
    return torch.cat([loaded.model(prepare(each, loaded.preprocessing)) for each in split.inputs.split(16)])


def rows(name):
    whole, classes = load_data(name), CLASSES[name]
    test = first_of(whole.test, classes, TESTS_PER_CLASS)
    test_features, names = features(test), tuple(whole.classes[each] for each in classes)
    for count in (5, 20, 60):
        data = replace(whole, train=first_of(whole.train, classes, count), test=test, classes=names)
        regression = LogisticRegression(max_iter=2000).fit(features(data.train), data.train.labels)
        row = [name, str(count), f"{regression.score(test_features, test.labels):.1%}"]
        for epochs in (3, 10):
            began = time.perf_counter()
            run = skipscope.train("resnet18", data, weights=WEIGHTS, epochs=epochs, validate_every=epochs)
            row.append(f"{run.metrics['top1']:.1%} in {time.perf_counter() - began:.0f} s")
        yield row


if __name__ == "__main__":
    print_table(
        ["Data", "Labels a class", "Logistic regression", "3 epochs", "10 epochs"],
        (row for name in CLASSES for row in rows(name)),
    )
