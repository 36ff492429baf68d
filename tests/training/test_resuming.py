"""Runs that are killed, shared among processes, overwritten or lost to NaN."""

import copy
import errno
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import skipscope
from skipscope import DivergedError, InputError, ModelError, OutputError
from skipscope.runs.folder import locked

pytestmark = pytest.mark.filterwarnings("ignore:the network is")
QUIET = {"tensorboard": False, "snapshots": 2}


class Killed(BaseException):
    pass


def network():
    torch.manual_seed(1)
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.3), nn.Conv2d(4, 4, 3)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))


def weights(folder):
    return load_file(folder / "weights.safetensors")


def assert_identical(first, second):
    torch.testing.assert_close(weights(first), weights(second), atol=0, rtol=0)


def timeless(run):
    return [{key: value for key, value in row.items() if key != "seconds"} for row in run.history]


def test_a_run_killed_at_any_write_resumes_to_the_same_bits(pictures, tmp_path, monkeypatch):
    settings = {"epochs": 2, "batch_size": 18, "checkpoint_seconds": 0, "flip": True, "shift": 1, **QUIET}
    whole = skipscope.train(network(), pictures, out=tmp_path / "whole", **settings)
    replace = Path.replace
    for fatal in itertools.count():
        writes, out = itertools.count(), tmp_path / str(fatal)

        def dying(scratch, target, writes=writes, fatal=fatal):
            if next(writes) == fatal:
                (scratch.parent / ".partial-left.safetensors").write_bytes(b"half")
                raise Killed
            return replace(scratch, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", dying)
            try:
                skipscope.train(network(), pictures, out=out, **settings)
                break
            except Killed:
                pass
        resumed = skipscope.train(network(), pictures, out=out, resume=True, **settings)
        assert_identical(out, whole.folder)
        assert (timeless(resumed), resumed.angles) == (timeless(whole), whole.angles)
        assert {file.name for file in out.iterdir()} == {file.name for file in whole.folder.iterdir()}
    assert fatal > 15


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "sgd", "precision": "float16"},
        {"optimizer": "muon", "precision": "bfloat16", "start_scale": 0.75},
        {"optimizer": "adamw", "precision": "float32", "workers": 1},
    ],
    ids=str,
)
def test_streamed_images_resume_in_mid_epoch_from_the_stored_settings(settings, photos, tmp_path):
    def interrupt(task, done, total):
        if task.startswith("Epoch") and done == 4:
            raise Killed

    settings = {
        "epochs": 2,
        "batch_size": 7,
        "random_crop": True,
        "checkpoint_seconds": 0,
        **QUIET,
    } | settings
    start = {"options": {"width": 2}, **settings}
    skipscope.train("cifar-resnet8", photos, out=tmp_path / "whole", **start | {"workers": 0})
    with pytest.raises(Killed):
        skipscope.train("cifar-resnet8", photos, out=tmp_path / "cut", progress=interrupt, **start)
    skipscope.train("cifar-resnet8", photos, out=tmp_path / "cut", resume=True)
    assert_identical(tmp_path / "whole", tmp_path / "cut")


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_process_killed_halfway_through_a_checkpoint_leaves_a_run_that_resumes(blobs, tmp_path):
    np.savez(data := tmp_path / "blobs.npz", x=blobs[0], y=blobs[1])
    script = f"""if True:
        import os, signal, skipscope
        calls = []
        def dying(descriptor):
            calls.append(descriptor)
            if len(calls) == 5:
                os.ftruncate(descriptor, 100)
                os.kill(os.getpid(), signal.SIGKILL)
        os.fsync = dying
        skipscope.train("residual-bn-2", {str(data)!r}, out={str(tmp_path / "cut")!r}, epochs=3, **{QUIET})
    """
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -signal.SIGKILL
    skipscope.train("residual-bn-2", data, out=tmp_path / "cut", resume=True)
    skipscope.train("residual-bn-2", data, out=tmp_path / "whole", epochs=3, **QUIET)
    assert_identical(tmp_path / "whole", tmp_path / "cut")


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.parametrize("lr", [0.005, "auto"])
def test_two_processes_match_one(lr, pictures, tmp_path):
    np.savez(data := tmp_path / "pictures.npz", x=pictures[0], y=pictures[1])
    settings = {
        "epochs": 3 if lr == "auto" else 30,
        "batch_size": 17,
        "optimizer": "sgd",
        "lr": lr,
        "flip": True,
        "shift": 1,
        **QUIET,
    }
    settings["validate_every"] = 15  # the run is long enough for the first process to try the recipe alone
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    command = ["-m", "skipscope", "train", "highway-3", "--data", data, "--out", tmp_path / "two", "--json"]
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            *launch,
            *command,
            *(f"--set={key}={value}" for key, value in settings.items()),
        ],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    one = skipscope.train("highway-3", data, out=tmp_path / "one", **settings)
    torch.testing.assert_close(weights(tmp_path / "two"), weights(one.folder), atol=1e-5, rtol=0)
    printed = json.loads(done.stdout)
    assert (lr == "auto" or one.diagnosis.trial) and "could not" not in str(printed["notes"])
    for metric in ("train_loss", "loss", "top1"):
        assert printed[metric] == pytest.approx(one.metrics[metric], abs=1e-5)


def test_a_run_is_replaced_only_when_asked(blobs, tmp_path):
    def train(model="mlp-2", **settings):
        return skipscope.train(model, blobs, out=tmp_path / "run", **{"epochs": 1, **QUIET} | settings)

    folder = train().folder
    (folder / "notes.txt").write_text("mine")
    before = {file: file.read_bytes() for file in folder.iterdir()}
    with pytest.raises(OutputError, match="already holds a run"):
        train(seed=1)
    with pytest.raises(ModelError):
        train(nn.Linear(6, 2), overwrite=True)
    with locked(folder), pytest.raises(OutputError, match="Another process"):
        train(overwrite=True)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before

    train(seed=1, overwrite=True)
    assert (folder / "weights.safetensors").read_bytes() != before[folder / "weights.safetensors"]
    assert (folder / "notes.txt").read_text() == "mine"
    (folder / "run.json").unlink()
    with pytest.raises(OutputError, match="would replace checkpoint"):
        train(resume=True)


@pytest.mark.parametrize(
    "stop", [Killed(), OSError(errno.ENOSPC, "No space left")], ids=["kill", "full disk"]
)
def test_an_overwrite_that_stops_at_any_write_leaves_one_whole_run(stop, blobs, tmp_path, monkeypatch):
    def train(out, **settings):
        return skipscope.train("mlp-1", blobs, out=out, epochs=1, batch_size=81, **QUIET | settings)

    old, new = train(tmp_path / "old").folder, train(tmp_path / "new", seed=1).folder
    replace, survivors = Path.replace, []
    for fatal in itertools.count():
        writes, out = itertools.count(), shutil.copytree(old, tmp_path / str(fatal))

        def dying(scratch, target, writes=writes, fatal=fatal):
            if next(writes) == fatal:
                raise stop
            return replace(scratch, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", dying)
            try:
                train(out, seed=1, overwrite=True)
                break
            except (Killed, OutputError):
                pass
        survivors.append([old, new][train(out, resume=True).recipe.seed])
        assert_identical(out, survivors[-1])
        assert {file.name for file in out.iterdir()} == {file.name for file in old.iterdir()}
    assert survivors == [old] * 3 + [new] * (fatal - 3) and fatal > 6


@pytest.mark.parametrize("error", [DivergedError, KeyboardInterrupt])
def test_an_overwrite_that_fails_before_its_first_checkpoint_changes_nothing(error, blobs, tmp_path):
    def interrupt(task, done, total):
        if task.startswith("Epoch") and error is KeyboardInterrupt:
            raise error

    folder = skipscope.train("mlp-4", blobs, out=tmp_path / "run", epochs=1, **QUIET).folder
    before = {file: file.read_bytes() for file in folder.iterdir()}
    settings = {"optimizer": "sgd", "lr": 1e12, "progress": interrupt, **QUIET}
    with pytest.raises(error) as stop:
        skipscope.train("mlp-4", blobs, out=folder, overwrite=True, **settings)
    assert "is unchanged" in stop.value.__notes__[0]
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_a_run_may_change_to_float16_and_back(blobs, tmp_path):
    for epochs, precision in enumerate(["float32", "float16", "float32"], 1):
        run = skipscope.train(
            "mlp-1", blobs, out=tmp_path, resume=True, epochs=epochs, precision=precision, **QUIET
        )
    losses = [row["train_loss"] for row in run.history]
    assert losses[0] > losses[1] > losses[2]


def test_a_run_with_a_damaged_image_goes_on_in_the_ways_that_its_messages_name(photos, tmp_path):
    def train(**settings):
        return skipscope.train("mlp-1", photos, **{"out": tmp_path / "run", **QUIET} | settings)

    first, image = train(epochs=1, validation=0, batch_size=8), photos / "red" / "7.png"
    image.write_bytes(image.read_bytes()[:100])
    with pytest.raises(InputError, match=r"7\.png"):
        train(resume=True, epochs=2)
    image.unlink()
    with pytest.raises(InputError, match=f"under its own name.*--weights {first.folder}"):
        train(resume=True, epochs=2)
    tuned = train(weights=first.folder, out=tmp_path / "next", epochs=1, lr=1e-9)
    torch.testing.assert_close(weights(tuned.folder), weights(first.folder))
    shutil.copy(photos / "red" / "6.png", image)
    assert len(train(resume=True, epochs=2).history) == 2


def test_resuming_may_add_epochs_and_refuses_other_changes(blobs, tmp_path):
    def resume(model="mlp-2", data=blobs, **settings):
        return skipscope.train(model, data, out=tmp_path, resume=True, **QUIET | settings)

    first = resume(epochs=2)
    for change, message in [
        ({"lr": 0.5}, "lr = 0.003, not 0.5"),
        ({"epochs": 1}, "epochs = 2, not 1"),
        ({"model": "mlp-3"}, "trains mlp-2"),
        ({"options": {"width": 5}}, "width=5"),
        ({"data": (blobs[0] + 1, blobs[1])}, "other data"),
    ]:
        with pytest.raises(InputError, match=message):
            resume(**change)
    longer = resume(tmp_path, epochs=3)
    assert longer.history[:2] == first.history and len(longer.history) == 3

    (tmp_path / "checkpoint.safetensors").write_bytes(b"\x80\x04not tensors")
    with pytest.raises(ModelError, match="Cannot resume"):
        resume()


@pytest.mark.usefixtures("drawn")
def test_nan_stops_the_run_and_keeps_the_last_good_checkpoint(blobs, tmp_path):
    model, good = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3)), {}

    def spoil(task, done, total):
        if done == 4:
            good.update(copy.deepcopy(model.state_dict()))
            model[0].weight.data[0, 0] = torch.nan

    with pytest.raises(DivergedError, match=r"nan at step 5 of 20.*from step 4, is kept") as stop:
        skipscope.train(model, blobs, out=tmp_path, progress=spoil, batch_size=32, **QUIET)
    torch.testing.assert_close(weights(tmp_path), good, atol=0, rtol=0)
    torch.testing.assert_close(dict(model.state_dict()), good, atol=0, rtol=0)
    assert len(stop.value.history) == 2
    assert "The loss became nan" in (tmp_path / "report.html").read_text()


def test_weights_that_are_finite_but_overflow_are_not_kept(blobs, tmp_path):
    with pytest.raises(DivergedError, match="lr below 1e\\+12"):
        skipscope.train("mlp-4", blobs, out=tmp_path, optimizer="sgd", lr=1e12, checkpoint_seconds=0, **QUIET)
    assert skipscope.load_model(tmp_path).model(blobs[0]).isfinite().all()
