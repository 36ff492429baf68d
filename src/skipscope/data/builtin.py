"""The sets that have a name: two that come with scikit-learn, and four that are downloaded."""

import hashlib
import http.client
import os
import urllib.request
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from skipscope._utils.files import atomic, cache_folder
from skipscope._utils.progress import Progress
from skipscope.data.mnist_cifar import FASHION_CLASSES, find_data_sets, read_official
from skipscope.data.sets import Data
from skipscope.data.splits import Tensors
from skipscope.errors import InputError

# What each set's folder or archive is called, by its authors and by torchvision.
DIRECTORY_NAMES = {
    "mnist": ["mnist", "MNIST"],
    "fashion-mnist": ["fashion-mnist", "FashionMNIST"],
    "cifar10": [
        *("cifar10", "cifar-10", "cifar-10-batches-bin", "cifar-10-batches-py"),
        *("cifar-10-binary.tar.gz", "cifar-10-python.tar.gz"),
    ],
    "cifar100": [
        *("cifar100", "cifar-100", "cifar-100-binary", "cifar-100-python"),
        *("cifar-100-binary.tar.gz", "cifar-100-python.tar.gz"),
    ],
}
# Each set's mirrors, and the MD5 sums of its files.
DOWNLOADS = {
    "mnist": (
        ["https://ossci-datasets.s3.amazonaws.com/mnist/", "http://yann.lecun.com/exdb/mnist/"],
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
    ),
    "fashion-mnist": (
        ["http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"],
        {
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
    ),
    "cifar10": (
        ["https://www.cs.toronto.edu/~kriz/"],
        {"cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"},
    ),
    "cifar100": (
        ["https://www.cs.toronto.edu/~kriz/"],
        {"cifar-100-python.tar.gz": "eb9058c3a382ffc7106e4002c42a8d85"},
    ),
}
NAMES = ("digits", "photos", *DIRECTORY_NAMES)
SYSTEM_FOLDER = Path("/usr/share/datasets")
MAX_DOWNLOAD_BYTES = 2**29  # three times the largest of the files


def read_named(name: str, progress: Progress) -> Data:
    if name == "digits":
        return digits()
    if name == "photos":
        return photos()
    data = read_official(_on_disk(name) or _download(name, progress), progress)
    if name == "fashion-mnist" and len(data.classes) == len(FASHION_CLASSES):
        data = replace(data, classes=FASHION_CLASSES)
    return replace(data, name=name)


def digits() -> Data:
    """1,797 handwritten digits of 8×8 pixels, with a fixed fifth held out."""
    from sklearn.datasets import load_digits  # slow to import

    bundle = load_digits()
    pixels = torch.from_numpy(np.rint(bundle.images * (255 / 16)).astype(np.uint8))[:, None]
    whole = Tensors(pixels, torch.from_numpy(bundle.target).long())
    return Data(name="digits", train=whole, classes=tuple("0123456789")).with_validation(0.2)


def photos(count: int = 64, side: int = 224) -> Data:
    """Seeded square crops of two photos, labelled by the photo."""
    from sklearn.datasets import load_sample_images  # slow to import

    originals = [torch.tensor(image).permute(2, 0, 1) for image in load_sample_images().images]
    labels = torch.arange(count) % 2
    corners = torch.rand(count, 2, generator=torch.Generator().manual_seed(0)).tolist()
    crops = []
    for label, (down, across) in zip(labels.tolist(), corners, strict=True):
        photo = originals[label]
        top, left = int(down * (photo.shape[1] - side)), int(across * (photo.shape[2] - side))
        crops.append(photo[:, top : top + side, left : left + side])
    return Data(name="photos", train=Tensors(torch.stack(crops), labels), classes=("temple", "flower"))


def _on_disk(name: str) -> Path | None:
    roots = [Path(own)] if (own := os.environ.get("SKIPSCOPE_DATA")) else []
    for path in (root / entry for root in (*roots, SYSTEM_FOLDER) for entry in DIRECTORY_NAMES[name]):
        if found := find_data_sets(path) if path.is_dir() else [path] if path.is_file() else []:
            return found[0]
    return None


def _download(name: str, progress: Progress) -> Path:
    folder, (mirrors, files) = cache_folder() / name, DOWNLOADS[name]
    for file, md5 in files.items():
        if (folder / file).is_file() or (folder / file.removesuffix(".gz")).is_file():
            continue
        for url in (mirror + file for mirror in mirrors):
            try:
                content = _fetch(url, md5, f"Downloading {file}", progress)
                break
            except (OSError, http.client.HTTPException) as error:
                failure = f"{url} ({getattr(error, 'reason', error)})"
        else:
            raise InputError(
                f"Cannot download {failure}. Fetch {', '.join(files)} by hand into {folder}, "
                "or pass the path of a folder that holds the set."
            )
        with atomic(folder / file) as scratch:
            scratch.write_bytes(content)
    return find_data_sets(folder)[0]


def _fetch(url: str, md5: str, task: str, progress: Progress) -> bytearray:
    content = bytearray()
    with urllib.request.urlopen(url, timeout=30) as response:
        total = int(response.headers.get("Content-Length") or 0)
        while (chunk := response.read(2**18)) and len(content) < MAX_DOWNLOAD_BYTES:
            content += chunk
            progress(task, len(content), max(total, len(content)))
    if hashlib.md5(content, usedforsecurity=False).hexdigest() != md5:
        raise OSError("its checksum is not that of the official file")
    return content
