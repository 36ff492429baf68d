"""Each file of a run folder, damaged in turn: every command gives the right result or refuses."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import skipscope
from skipscope import ModelError, SkipscopeError, detection
from skipscope.cli.app import build
from skipscope.training.run_writer import RunWriter
from tests.detection.conftest import write_split

pytestmark = pytest.mark.filterwarnings("ignore:the network is")
CHECKPOINT, WEIGHTS, MANIFEST = "checkpoint.safetensors", "weights.safetensors", "run.json"
DERIVED = ["config.toml", "metrics.csv", "angles.csv", "curves.png", "report.html"]
DAMAGES = ["missing", "cut short", "flipped bytes", "another run's"]


class Killed(BaseException):
    pass


class Classifier:
    """Its sibling has the same model, data and recipe, and starts from other weights."""

    def __init__(self, root):
        labels = torch.arange(12) % 3
        self.data = (
            torch.randn(12, 6, generator=torch.Generator().manual_seed(0)) + torch.eye(6)[labels],
            labels,
        )

    def start(self, out, seed, **settings):
        model = skipscope.load_model(
            "mlp-2", options={"width": 4}, input_shape=(6,), num_classes=3, seed=seed
        )
        settings = {"epochs": 1, "batch_size": 3, "snapshots": 1, "tensorboard": False} | settings
        return skipscope.train(model, self.data, out=out, **settings)

    def resume(self, out):
        return skipscope.train("mlp-2", self.data, out=out, resume=True, epochs=2)

    def readers(self, run):
        yield lambda: skipscope.evaluate(run, self.data).loss
        yield lambda: skipscope.evaluate("mlp-2", self.data, weights=run).loss
        yield lambda: skipscope.evaluate("mlp-2", self.data, weights=run / WEIGHTS).loss


class Detector:
    model = "faster-rcnn-cifar-resnet8"

    def __init__(self, root):
        self.data = write_split(root / "shapes", "train2017", 0)

    def start(self, out, seed):
        options = {"min_size": 32, "width": 4, "proposals": 5, "box_batch_size_per_image": 4}
        settings = {"epochs": 1, "precision": "float32", "tensorboard": False, "seed": seed}
        return detection.train(self.model, self.data, out=out, options=options, limit=1, **settings)

    def resume(self, out):
        return detection.train(self.model, self.data, out=out, resume=True, limit=1, epochs=2)

    def readers(self, run):
        yield lambda: sum(p.sum().item() for p in skipscope.load_model(run).model.parameters())


class Runs:
    """A run, its sibling, and what the commands give on the whole run."""

    def __init__(self, kind, root):
        self.task = kind(root)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(RunWriter, "draw", lambda *_: None)
            self.run, self.sibling = (self.task.start(root / str(seed), seed).folder for seed in (0, 1))
            self.resumed = self.task.resume(shutil.copytree(self.run, root / "resumed")).model.state_dict()
        for folder in (self.run, self.sibling):
            Image.new("L", (9, 9)).save(folder / "curves.png")
            (folder / "report.html").write_text(f"<title>{folder}</title>")
        self.results = [read() for read in self.task.readers(self.run)]

    def check(self, run):
        """Returns how many readers refused, and whether resuming did."""
        before, refusals = contents(run), 0
        for read, right in zip(self.task.readers(run), self.results, strict=True):
            try:
                result = read()
            except SkipscopeError:
                refusals += 1
            else:
                assert result == right
        return refusals, self.refuses_to_resume(run, before)

    def refuses_to_resume(self, run, before):
        try:
            resumed = self.task.resume(run)
        except SkipscopeError:
            assert contents(run) == before
            return True
        torch.testing.assert_close(resumed.model.state_dict(), self.resumed, atol=0, rtol=0)
        torch.testing.assert_close(load_file(run / WEIGHTS), dict(self.resumed), atol=0, rtol=0)
        return False


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return Runs(Classifier, tmp_path_factory.mktemp("classifier"))


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    return Runs(Detector, tmp_path_factory.mktemp("detector"))


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def damage(path, how, sibling):
    data = bytearray(path.read_bytes())
    if how == "missing":
        path.unlink()
    elif how == "cut short":
        path.write_bytes(data[: len(data) // 2])
    elif how == "flipped bytes":
        data[data.index(b'"fingerprint": "') + 16 if path.name == MANIFEST else -8] ^= 1
        path.write_bytes(data)
    else:
        shutil.copy(sibling / path.name, path)


def without_checksums(source, folder):
    """A copy of the run as release 0.1.0 wrote it."""
    shutil.copytree(source, folder)
    manifest = json.loads((folder / MANIFEST).read_text())
    del manifest["id"]
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2))
    with safe_open(source / CHECKPOINT, "pt") as file:
        save_file(load_file(source / CHECKPOINT), folder / CHECKPOINT, {"state": file.metadata()["state"]})
    save_file(load_file(source / WEIGHTS), folder / WEIGHTS, {"skipscope-run": json.dumps(manifest)})
    return folder


@pytest.mark.parametrize("how", DAMAGES)
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(("classifier", name) for name in (CHECKPOINT, WEIGHTS, MANIFEST, *DERIVED)),
        *(("detector", name) for name in (CHECKPOINT, WEIGHTS, MANIFEST)),
    ],
)
def test_a_damaged_file_is_harmless_or_refused(kind, name, how, request, tmp_path):
    runs = request.getfixturevalue(kind)
    run = shutil.copytree(runs.run, tmp_path / "run")
    damage(run / name, how, runs.sibling)
    if (kind, name, how) == ("classifier", WEIGHTS, "another run's"):  # by its own name, that file is whole
        with pytest.raises(ModelError, match="disagree on the run's id"):
            skipscope.evaluate(run, runs.task.data)
        assert runs.refuses_to_resume(run, contents(run))
        return
    readers_refused, resume_refused = runs.check(run)
    assert bool(readers_refused) == (name in (WEIGHTS, MANIFEST))
    assert resume_refused == (name not in DERIVED and (name, how) != (WEIGHTS, "missing"))


@pytest.mark.parametrize(
    "command",
    [
        "diagnose RUN",
        "predict RUN",
        "compare RUN RUN",
        "repair RUN --dry-run",
        "evaluate RUN --data ARRAYS",
        "classify RUN IMAGE",
        "fewshot RUN --data ARRAYS",
        "train RUN --data ARRAYS --out NEW",
        "detect evaluate RUN --data COCO",
        "detect predict RUN IMAGE --out NEW",
        "detect train RUN --data COCO --out NEW",
    ],
)
def test_every_command_refuses_damaged_weights_or_a_damaged_manifest(command, classifier, detector, tmp_path):
    runs, app = detector if command.startswith("detect") else classifier, build()
    np.savez(tmp_path / "data.npz", x=classifier.task.data[0], y=classifier.task.data[1])
    paths = {"ARRAYS": tmp_path / "data.npz", "COCO": detector.task.data, "NEW": tmp_path / "new"}
    paths["IMAGE"] = runs.run / "curves.png"
    for name, how in [(WEIGHTS, "flipped bytes"), (MANIFEST, "another run's")]:
        run = paths["RUN"] = shutil.copytree(runs.run, tmp_path / name)
        damage(run / name, how, runs.sibling)
        before = contents(run)
        result = CliRunner().invoke(app, [str(paths.get(word, word)) for word in command.split()])
        assert result.exit_code == 2 and "Restore the run's own files" in result.stderr
        assert contents(run) == before and not paths["NEW"].exists()


@pytest.mark.parametrize("name", [CHECKPOINT, WEIGHTS, MANIFEST])
def test_no_flipped_bit_changes_a_result(name, classifier, tmp_path):
    chance = random.Random(name)
    for trial in range(25):
        run = shutil.copytree(classifier.run, tmp_path / str(trial))
        data = bytearray((run / name).read_bytes())
        data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        (run / name).write_bytes(data)
        assert classifier.check(run)[1] or name == MANIFEST


def test_a_deleted_checkpoint_does_not_let_another_model_take_the_folder(classifier, tmp_path):
    run = shutil.copytree(classifier.run, tmp_path / "run", ignore=shutil.ignore_patterns(CHECKPOINT))
    before = contents(run)
    with pytest.raises(ModelError, match=f"is missing.*--weights {run}"):
        skipscope.train("highway-2", classifier.task.data, out=run, resume=True)
    assert contents(run) == before


def test_an_older_checkpoint_does_not_replace_newer_weights(classifier, tmp_path):
    run = classifier.task.resume(shutil.copytree(classifier.run, tmp_path / "run")).folder
    shutil.copy(classifier.run / CHECKPOINT, run)
    assert classifier.refuses_to_resume(run, contents(run))


@pytest.mark.parametrize("how", DAMAGES)
@pytest.mark.parametrize("name", [CHECKPOINT, WEIGHTS, "metrics.csv"])
def test_a_run_without_checksums_keeps_its_weights(name, how, classifier, tmp_path):
    run = without_checksums(classifier.run, tmp_path / "run")
    if (name, how) == (CHECKPOINT, "flipped bytes"):
        tensors = load_file(classifier.run / CHECKPOINT)
        data = (run / name).read_bytes()
        numbers = tensors[min(tensors)].numpy()
        (run / name).write_bytes(data.replace(numbers.tobytes(), np.nextafter(numbers, 9).tobytes()))
    else:
        damage(run / name, how, without_checksums(classifier.sibling, tmp_path / "sibling"))
    before = contents(run)
    refused = classifier.refuses_to_resume(run, before)
    assert refused == (name != "metrics.csv" and (name, how) != (WEIGHTS, "missing"))
    if not refused:
        assert contents(run).get("weights-before-resume.safetensors") == before.get(WEIGHTS)


def test_weights_without_a_checksum_get_a_note_if_the_checkpoint_differs(classifier, tmp_path):
    run = without_checksums(classifier.run, tmp_path / "run")
    assert skipscope.load_model(run).notes == ()
    damage(run / WEIGHTS, "flipped bytes", None)
    assert any("may be damaged" in note for note in skipscope.evaluate(run, classifier.task.data).notes)
    damage(run / CHECKPOINT, "cut short", None)
    assert skipscope.load_model(run).notes == ()


@pytest.mark.parametrize("saves", [2, 3, 4])
def test_a_run_without_checksums_resumes_after_a_kill_between_its_two_files(saves, classifier, tmp_path):
    task, replace, written = classifier.task, Path.replace, []

    def dying(scratch, target):
        written.append(target.name)
        if written.count(WEIGHTS) == saves:
            raise Killed
        return replace(scratch, target)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Path, "replace", dying)
        task.start(tmp_path / "cut", 0, epochs=2, checkpoint_seconds=0)
    resumed = task.resume(without_checksums(tmp_path / "cut", tmp_path / "run"))
    whole = task.start(None, 0, epochs=2)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)


UNUSUAL_BUFFERS = """
import torch
from torch import nn

class Net(nn.Linear):
    def __init__(self, at_first):
        super().__init__(6, 3)
        self.register_buffer("unknown", torch.tensor(torch.nan if at_first else 0.0))
        self.register_buffer("mask", torch.tensor([-torch.inf, 0.0]))

    def forward(self, x):
        self.unknown.fill_(torch.nan)
        return super().forward(x)
"""


@pytest.mark.parametrize(("checksums", "at_first"), [(True, 0), (True, 1), (False, 1)])
def test_a_buffer_of_nan_or_infinity_is_no_damage(checksums, at_first, blobs, tmp_path):
    (tmp_path / "net.py").write_text(UNUSUAL_BUFFERS)
    model, options = f"{tmp_path}/net.py:Net", {"at_first": at_first}
    run = skipscope.train(model, blobs, options=options, out=tmp_path / "run", epochs=1, snapshots=0).folder
    run = run if checksums else without_checksums(run, tmp_path / "released")
    loaded = skipscope.load_model(run)
    assert loaded.model.unknown.isnan() and loaded.notes == ()
    assert len(skipscope.train(model, blobs, out=run, resume=True, epochs=2).history) == 2


@pytest.mark.parametrize("with_weights", [True, False])
def test_a_checkpoint_without_a_checksum_is_refused_for_new_nan(with_weights, classifier, tmp_path):
    run = without_checksums(classifier.run, tmp_path / "run")
    tensors = load_file(run / CHECKPOINT)
    tensors["model/head.weight"][0, 0] = torch.nan
    with safe_open(classifier.run / CHECKPOINT, "pt") as file:
        save_file(tensors, run / CHECKPOINT, {"state": file.metadata()["state"]})
    if not with_weights:
        (run / WEIGHTS).unlink()
    with pytest.raises(ModelError, match="holds NaN"):
        classifier.task.resume(run)
