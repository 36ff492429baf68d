"""A loader of the bundled digits, and a diagnosis on it."""

import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset

import skipscope

IMAGES, LABELS = map(torch.tensor, load_digits(return_X_y=True))
IMAGES = ((IMAGES - IMAGES.mean()) / IMAGES.std()).float()


def loader(targets=LABELS, **options):
    return DataLoader(TensorDataset(IMAGES, targets), 64, drop_last=True, **options)


def diagnose(model, inputs=None, **options):
    return skipscope.diagnose(model, loader() if inputs is None else inputs, predict=False, **options)


def codes(diagnosis):
    return [finding.code for finding in diagnosis.findings]
