"""train, evaluate and classify, from one to the next."""

import json

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch import nn
from typer.testing import CliRunner

import skipscope
from skipscope.cli.app import build
from skipscope.training.classification_task import ClassificationTask
from skipscope.training.plots import confusion_plot


def call(*words, status=0):
    result = CliRunner().invoke(build(), list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


@pytest.mark.usefixtures("drawn")
def test_a_folder_of_images_becomes_a_classifier(photos, tmp_path):
    run = tmp_path / "run"
    start = ["train", "cifar-resnet8", "-o", "width=4", "--data", photos, "--out", run, "--epochs", 8]
    trained = json.loads(
        call(*start, "--batch-size", 7, "--lr", 0.03, "--set", "snapshots=2", "--json").stdout
    )
    assert trained["top1"] == 1
    written = {"run.json", "config.toml", "metrics.csv", "angles.csv", "curves.png", "weights.safetensors"}
    assert written < {file.name for file in run.iterdir()}
    assert (run / "report.html").read_text().count("<img") == 2
    assert "--resume" in call(*start, status=2).stderr

    scored = json.loads(call("evaluate", run, "--data", photos, "--json", "--save", run / "c.png").stdout)
    assert (scored["examples"], scored["split"]) == (3, "test")
    assert scored["loss"] == pytest.approx(trained["loss"], abs=1e-5)
    assert (run / "c.png").read_bytes().startswith(b"\x89PNG")

    images = [photos / name / "0.png" for name in ("red", "<b>blue$")]
    found = json.loads(call("classify", run, *images, "--json").stdout)["images"]
    assert [image["classes"][0]["label"] for image in found] == ["red", "<b>blue$"]
    assert sum(one["probability"] for one in found[0]["classes"]) == pytest.approx(1)
    assert call("classify", run, images[1], "--top", 1).stdout.splitlines()[1].endswith("%  <b>blue$")

    for path in (photos / "grün").iterdir():  # with a class gone, the others' numbers shift
        path.unlink()
    (photos / "grün").rmdir()
    assert "Top-1 100.00%" in call("evaluate", run, "--data", photos).stdout
    (photos / "red").rename(photos / "pink")
    assert "'pink'" in call("evaluate", run, "--data", photos, status=2).stderr


def test_a_table_is_evaluated_on_the_runs_own_column_and_scaling(blobs, tmp_path):
    rows = [f"{'abc'[y]},{1000 * x[0] + 5000},{x[1]},{x[2]}" for x, y in zip(*blobs, strict=True)]
    (table := tmp_path / "table.csv").write_text("\n".join(["kind,x,y,z", *rows]))
    run = skipscope.train("mlp-2", table, out=tmp_path / "run", label="kind", tensorboard=False)
    assert skipscope.evaluate(run.folder, table, split="all").top1 > 0.9
    assert skipscope.evaluate("mlp-2", table, weights=run.folder).loss == pytest.approx(run.metrics["loss"])


def test_the_metrics_equal_scikit_learns():
    model, inputs, labels = (
        nn.Sequential(nn.Dropout(), nn.Linear(4, 8)),
        torch.randn(200, 4),
        torch.arange(200) % 8,
    )
    result = skipscope.evaluate(model, (inputs, labels), batch_size=7)
    assert model.training
    chances = model.eval()(inputs).double().softmax(1).detach()
    assert result.top1 == pytest.approx(metrics.accuracy_score(labels, chances.argmax(1)))
    assert result.top5 == pytest.approx(metrics.top_k_accuracy_score(labels, chances, k=5))
    assert result.loss == pytest.approx(metrics.log_loss(labels, chances))
    assert result.confusion.tolist() == metrics.confusion_matrix(labels, chances.argmax(1)).tolist()


def test_numbered_classes_keep_their_numbers_when_some_are_missing(tmp_path):
    inputs = np.float32([[-1], [1]] * 5)
    np.savez(tmp_path / "some.npz", x=inputs, y=[3, 7] * 5)
    model = nn.Linear(1, 10, bias=False)
    model.weight.data = (torch.eye(10)[7] - torch.eye(10)[3])[:, None]
    assert skipscope.evaluate(model, tmp_path / "some.npz").top1 == 1


def test_of_many_classes_the_plot_leads_with_the_commonest_mistake():
    labels, predictions = np.r_[:100, 70, 70, 3], np.r_[:100, 41, 41, 4]
    axes = confusion_plot(labels, predictions, [f"c{i}" for i in range(100)]).axes[0]
    assert [tick.get_text() for tick in axes.get_yticklabels()[:4]] == ["c70", "c41", "c3", "c4"]


def test_an_untrained_model_and_bad_files_are_named(photos):
    image = photos / "red" / "0.png"
    assert "untrained" in call("classify", "cifar-resnet8", image).stderr
    assert "not a run" in call("classify", photos, image, status=2).stderr
    image.write_bytes(image.read_bytes()[:60])
    assert "0.png" in call("classify", "cifar-resnet8", image, status=2).stderr
    assert (
        "no setting 'out'"
        in call("train", "mlp-2", "--data", "x", "--out", "y", "--set", "out=1", status=2).stderr
    )


def test_an_interrupt_tells_how_to_go_on(blobs, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    np.savez(data := tmp_path / "blobs.npz", x=blobs[0], y=blobs[1])
    monkeypatch.setattr(ClassificationTask, "score", interrupt)
    told = call("train", "mlp-1", "--data", data, "--out", tmp_path, "--set", "snapshots=0", status=130)
    assert told.stderr.endswith(
        f"Interrupted. The run in {tmp_path} goes on from its checkpoint with --resume.\n"
    )
