import copy
import csv
import itertools
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import skipscope


def network():
    return nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 3))


def own_loop(model, data, after_step):
    torch.manual_seed(0)
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    for _ in range(20):
        F.cross_entropy(model(data[0]), data[1]).backward()
        optimizer.step()
        after_step()
        optimizer.zero_grad()


def test_the_angles_are_the_means_over_pairs(blobs):
    model, inputs, labels = network().eval(), blobs[0][:9], blobs[1][:9]
    (row,) = skipscope.Monitor(model, inputs, labels, layers=["2"]).angles
    features, angles = model[:3](inputs), {True: [], False: []}
    for i, j in itertools.combinations(range(9), 2):
        angles[bool(labels[i] == labels[j])].append(F.cosine_similarity(features[i], features[j], 0).acos())
    assert row.within == pytest.approx(torch.stack(angles[True]).mean().item(), abs=1e-5)
    assert row.between == pytest.approx(torch.stack(angles[False]).mean().item(), abs=1e-5)


def test_a_monitor_sees_the_classes_separate_and_does_not_disturb_the_loop(blobs, tmp_path):
    watched = network()
    alone = copy.deepcopy(watched)
    monitor = skipscope.Monitor(watched, *blobs, every=10, layers=2)
    own_loop(watched, blobs, monitor.step)
    own_loop(alone, blobs, lambda: None)
    torch.testing.assert_close(watched.state_dict(), alone.state_dict(), atol=0, rtol=0)

    assert [(row.step, row.layer) for row in monitor.angles] == list(itertools.product([0, 10, 20], "04"))
    first, last = monitor.angles[1], monitor.angles[-1]
    assert last.between - last.within > first.between - first.within + 0.5
    monitor.save(tmp_path / "angles.csv")
    with (tmp_path / "angles.csv").open() as file:
        assert float(list(csv.DictReader(file))[-1]["within"]) == last.within


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([0, 1, 2], {}, "two inputs of one class"),
        ([0, 0, 1], {"every": 0}, "at least 1"),
        ([0, 0, 1], {"layers": ["fc"]}, "no row 'fc'"),
    ],
)
def test_a_monitor_that_could_show_nothing_is_refused(labels, options, message):
    with pytest.raises(skipscope.InputError, match=message):
        skipscope.Monitor(network(), torch.randn(3, 6), labels, **options)


def test_a_monitor_needs_no_labels(blobs, tmp_path):
    model = network().eval()
    monitor = skipscope.Monitor(model, blobs[0])
    rows = {row.name: row for row in skipscope.measure(model, blobs[0])}
    assert not monitor.angles and [each.layer for each in monitor.samples] == list(rows)
    for each in monitor.samples:
        assert (each.angle, each.rms, each.dead) == (
            rows[each.layer].angle,
            rows[each.layer].rms,
            rows[each.layer].dead,
        )
    monitor.save(tmp_path / "samples.csv")
    assert "attention_logit" in (tmp_path / "samples.csv").read_text() and monitor.plot().axes


def test_tensorboard_holds_each_step_once_after_a_resume(blobs, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    skipscope.train(network(), blobs, out=tmp_path, epochs=2, batch_size=32, snapshots=2)
    run = skipscope.train(network(), blobs, out=tmp_path, epochs=4, resume=True)
    log = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in log.Scalars("metrics/top1")] == [2, 4, 6, 8]
    expected = [math.degrees(row.between) for row in run.angles if row.layer == "4"]
    assert [event.value for event in log.Scalars("angle_between/4")] == pytest.approx(expected)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_under_tensorboard_is_a_message(blobs, tmp_path):
    pytest.importorskip("tensorboard")

    def fill(task, done, total):
        for file in tmp_path.glob("tensorboard/*"):
            file.unlink()
            file.symlink_to("/dev/full")

    with pytest.raises(skipscope.OutputError, match="Free some space"):
        skipscope.train(network(), blobs, out=tmp_path, epochs=1, snapshots=0, progress=fill)
    assert len(skipscope.train(network(), blobs, out=tmp_path, resume=True).history) == 1


def test_the_angles_do_not_depend_on_writes_in_place(blobs):
    model = network().eval()
    expected = skipscope.Monitor(model, *blobs).angles
    model[2].inplace = True
    assert skipscope.Monitor(model, *blobs).angles == expected
