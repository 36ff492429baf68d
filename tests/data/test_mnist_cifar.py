import gzip
import hashlib
import lzma
import os
import pickle
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from torchvision import datasets

from skipscope import InputError
from skipscope.data import load_data
from skipscope.data.builtin import DOWNLOADS

RANDOM = np.random.default_rng(0)
DIGITS = RANDOM.integers(256, size=(10, 28, 28), dtype=np.uint8)
PHOTOS = RANDOM.integers(256, size=(10, 3, 32, 32), dtype=np.uint8)
LABELS = RANDOM.permutation(10).astype(np.uint8)


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def write_mnist(folder, suffix="", pack=bytes):
    folder.mkdir(parents=True)
    for split, count in (("train", 10), ("t10k", 4)):
        (folder / f"{split}-images-idx3-ubyte{suffix}").write_bytes(pack(idx(DIGITS[:count])))
        (folder / f"{split}-labels-idx1-ubyte{suffix}").write_bytes(pack(idx(LABELS[:count])))
    return folder


def write_cifar(folder, classes, protocol=None):
    folder.mkdir(parents=True)
    ten, names, rows = classes == 10, [f"class{n}" for n in range(classes)], PHOTOS.reshape(10, -1)
    for batch in [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"] if ten else ["train", "test"]:
        if protocol:
            content = {b"data": rows, b"labels" if ten else b"fine_labels": LABELS.tolist()}
            (folder / batch).write_bytes(pickle.dumps(content, protocol))
        else:
            columns = [LABELS, rows] if ten else [LABELS * 0, LABELS, rows]
            (folder / f"{batch}.bin").write_bytes(np.column_stack(columns).tobytes())
    if protocol:
        meta = {"label_names" if ten else "fine_label_names": names}
        (folder / ("batches.meta" if ten else "meta")).write_bytes(pickle.dumps(meta, protocol))
    else:
        (folder / ("batches.meta.txt" if ten else "fine_label_names.txt")).write_text(
            "\n".join(names) + "\n\n"
        )
    return folder


@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress), (".xz", lzma.compress)])
def test_idx_files_packed_or_not(tmp_path, suffix, pack):
    folder = write_mnist(tmp_path / "MNIST" / "raw", suffix, pack)
    for source in (tmp_path, folder, folder / f"train-images-idx3-ubyte{suffix}"):
        data = load_data(source)
        assert np.array_equal(data.train.inputs, DIGITS[:, None])
        assert np.array_equal(data.train.labels, LABELS)
    assert [data.classes[label] for label in load_data(folder).test.labels] == list(map(str, LABELS[:4]))


@pytest.mark.parametrize("classes", [10, 100])
@pytest.mark.parametrize("protocol", [None, 2, 5])
@pytest.mark.parametrize("archive", [None, "gztar", "zip"])
def test_cifar_in_each_layout(tmp_path, classes, protocol, archive):
    source = write_cifar(tmp_path / "set" / "batches", classes, protocol)
    data = load_data(shutil.make_archive(tmp_path / "packed", archive, source.parent) if archive else source)
    assert len(data.train) == (50 if classes == 10 else 10)
    assert np.array_equal(data.test.inputs, PHOTOS) and np.array_equal(data.test.labels, LABELS)
    assert data.classes[-1] == f"class{classes - 1}"


def test_a_hostile_batch_is_never_run(tmp_path):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = write_cifar(tmp_path / "set", 10, 2)
    (folder / "data_batch_3").write_bytes(pickle.dumps({"data": Hostile()}))
    with pytest.raises(InputError, match=r"data_batch_3.*asks to run"):
        load_data(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (write_mnist, "t10k-images-idx3-ubyte"),
        (partial(write_mnist, suffix=".gz", pack=gzip.compress), "train-images-idx3-ubyte.gz"),
        (partial(write_cifar, classes=10), "data_batch_2.bin"),
        (partial(write_cifar, classes=10, protocol=2), "test_batch"),
    ],
)
def test_a_file_cut_short_is_named(tmp_path, write, name):
    path = write(tmp_path / "set") / name
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(InputError, match=name):
        load_data(path.parent)


def test_a_missing_batch_and_two_sets_in_one_folder(tmp_path):
    (write_cifar(tmp_path / "cifar-10-batches-bin", 10) / "data_batch_4.bin").unlink()
    with pytest.raises(InputError, match="lacks CIFAR's data_batch_4"):
        load_data(tmp_path)
    write_mnist(tmp_path / "mnist")
    with pytest.raises(InputError, match="several data sets"):
        load_data(tmp_path)


def test_unpacking_stops_at_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("skipscope.data.archives.MAX_BYTES", 10_000)
    (tmp_path / "images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(100_000)))
    with pytest.raises(InputError, match="limit"):
        load_data(tmp_path)


def test_a_changed_file_is_unpacked_again(tmp_path, isolated):
    for value in (1, 2):
        images = np.full((2000 + value, 28, 28), value, np.uint8)
        (path := tmp_path / "images-idx3-ubyte.xz").write_bytes(lzma.compress(idx(images), preset=0))
        assert [load_data(path).train.inputs.max() for _ in range(2)] == [value] * 2


@pytest.fixture
def mirror(tmp_path, monkeypatch, isolated):
    """A loopback server in place of each set's host."""
    folder = write_mnist(tmp_path / "served", ".gz", gzip.compress)
    shutil.make_archive(folder / "cifar-10-python", "gztar", write_cifar(tmp_path / "cifar", 10, 2))
    sums = {path.name: hashlib.md5(path.read_bytes()).hexdigest() for path in folder.iterdir()}
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}/"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    cifar = {"cifar-10-python.tar.gz": sums.pop("cifar-10-python.tar.gz")}
    files = {"cifar10": cifar, "mnist": sums, "fashion-mnist": sums}
    served = {name: ([address + "moved/", address], each) for name, each in files.items()}
    monkeypatch.setattr("skipscope.data.builtin.DOWNLOADS", served)
    yield folder
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("name", "first"), [("mnist", "0"), ("Fashion_MNIST", "T-shirt/top"), ("CIFAR-10", "class0")]
)
def test_a_set_is_downloaded_once(mirror, name, first):
    steps = []
    assert load_data(name, progress=lambda *step: steps.append(step)).classes[0] == first
    assert steps[0][0].startswith("Downloading")
    shutil.rmtree(mirror)
    assert load_data(name).classes[0] == first


def test_the_checksums_are_those_that_torchvision_has():
    for name, theirs in {"mnist": datasets.MNIST, "fashion-mnist": datasets.FashionMNIST}.items():
        assert DOWNLOADS[name][1] == dict(theirs.resources)
    for name, theirs in {"cifar10": datasets.CIFAR10, "cifar100": datasets.CIFAR100}.items():
        assert DOWNLOADS[name][1] == {theirs.filename: theirs.tgz_md5}


@pytest.mark.parametrize("spoil", [lambda path: path.unlink(), lambda path: path.write_text("<html>")])
def test_a_failed_download_says_where_the_files_go(mirror, tmp_path, spoil):
    spoil(mirror / "train-images-idx3-ubyte.gz")
    with pytest.raises(InputError, match=f"by hand into {tmp_path / 'cache' / 'mnist'}"):
        load_data("mnist")
    assert not list((tmp_path / "cache").rglob("*train-images*"))
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    write_mnist(tmp_path / "cache" / "mnist")
    assert len(load_data("mnist").train) == 10


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean mnist"):
        load_data("minst")


def test_the_real_mnist(data_dir):
    data = load_data(data_dir / "mnist")
    assert (len(data.train), len(data.test)) == (60_000, 10_000)
    assert data.train.labels[:5].tolist() == [5, 0, 4, 1, 9]
    assert data.train.inputs.numpy().mean() / 255 == pytest.approx(0.1307, abs=1e-4)
