"""A run reads a later table as it read the one that it was trained on."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import skipscope
from skipscope.data import Tensors, load_data, sample_batch
from skipscope.loading.batch_for_model import load_with_batch
from skipscope.training.run_writer import RunWriter

QUICK = {"tensorboard": False, "snapshots": 0, "epochs": 2}
RELEASED = Path(__file__).parents[1] / "samples" / "run-v1-table"


def passengers(count, seed):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "No.": np.arange(count) + 1,
            "age": random.normal(40, 10, count).round(2),
            "fare": random.integers(900, 3000, count),
            "port": random.choice(["Cork", "São Luís", "York"], count),
            "deck": random.choice(["01", "1", "A", "B", "C"], count),
        }
    )
    return table.assign(fate=np.where(table.age + 20 * (table.port == "Cork") > 45, "lost", "saved"))


TRAIN, TEST = passengers(80, 0), passengers(24, 1)


def expected_inputs(run, table):
    ports, decks = sorted(set(TRAIN.port)), sorted(set(TRAIN.deck))
    rows = [
        [row.age, row.fare, *(row.port == name for name in ports), *(row.deck == name for name in decks)]
        for row in table.fillna({"age": TRAIN.age.median()}).itertuples()
    ]
    return (torch.tensor(rows) - torch.tensor(run.preprocessing.mean)) / torch.tensor(run.preprocessing.std)


def expected_loss(run, table):
    labels = torch.tensor([run.classes.index(name) for name in table.fate])
    loss = torch.nn.functional.cross_entropy(run.model(expected_inputs(run, table)), labels)
    return pytest.approx(loss.item(), rel=1e-4)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    TRAIN.to_csv(folder / "train.csv", index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SKIPSCOPE_CACHE", str(folder / "cache"))
        patch.setattr(RunWriter, "draw", lambda *_: None)
        return skipscope.train("mlp-2", folder / "train.csv", label="fate", out=folder / "run", **QUICK)


@pytest.fixture
def save(tmp_path):
    def write(content, name="later.csv"):
        (tmp_path / name).write_bytes((content if isinstance(content, str) else csv(content)).encode())
        return tmp_path / name

    return write


def csv(table, **options):
    return table.to_csv(index=False, **options)


FORMS = {
    "clean": csv,
    "German": lambda t: "\ufeff" + csv(t, sep=";", decimal=",", lineterminator="\r\n"),
    "thousands": lambda t: csv(
        t.assign(fare=t.fare.map("{:_}".format).str.replace("_", ".")), sep=";", decimal=","
    ),
    "tabs": lambda t: csv(t, sep="\t"),
    "capitals": lambda t: csv(t).upper(),
    "reversed": lambda t: csv(t.iloc[:, ::-1]),
    "titles": lambda t: "Passengers,of,the,line,by,port\nExported today\n\n" + csv(t),
    "other extras": lambda t: csv(t.drop(columns="No.").assign(crew=3)),
    "no header": lambda t: csv(t, header=False),
    "label renamed": lambda t: csv(t.rename(columns={"fate": "class"})),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_as_people_save_it_gets_the_same_score(run, save, form):
    assert skipscope.evaluate(run.folder, save(FORMS[form](TEST))).loss == expected_loss(run, TEST)
    held_out = skipscope.evaluate(run, save(FORMS[form](TRAIN)))
    assert held_out.split == "test" and held_out.loss == pytest.approx(run.metrics["loss"])


@pytest.mark.parametrize("seed", range(6))
def test_any_few_rows_in_any_order_of_columns_are_read_as_in_training(run, save, seed):
    table = TEST.sample(1 + seed // 2, random_state=seed).sample(frac=1, axis=1, random_state=seed)
    table = table.assign(deck=["01", "1"][seed % 2], age=table.age if seed % 3 else np.nan)
    path = save(table)
    assert skipscope.evaluate(run, path).loss == expected_loss(run, table)
    batch = load_with_batch("mlp-2", weights=str(run.folder), data=str(path))
    order = torch.cdist(batch.inputs, expected_inputs(run, table)).argmin(1)
    torch.testing.assert_close(batch.inputs, expected_inputs(run, table)[order])
    assert [run.classes[label] for label in batch.labels] == list(table.fate.iloc[order.tolist()])


def test_the_decimal_mark_is_remembered(save):
    run = skipscope.train("mlp-2", save(FORMS["German"](TRAIN)), label="fate", **QUICK)
    result = skipscope.evaluate(run, save("age;fare;port;deck;fate\n40,125;1.200;Cork;A;lost"))
    row = {"age": 40.125, "fare": 1200, "port": "Cork", "deck": "A", "fate": "lost"}
    assert result.loss == expected_loss(run, pd.DataFrame([row]))


def test_a_new_category_is_none_of_the_old_ones(run, save):
    result = skipscope.evaluate(run, save(table := TEST.replace("Cork", "Bath")))
    assert result.loss == expected_loss(run, table) and "'Bath'" in result.notes[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEST.drop(columns="age"), "lacks columns .* 'age'"),
        (TEST.assign(AGE=3), "Several columns .* 'age'"),
        (TEST.drop(columns="fate"), "lacks the label column 'fate'"),
        (TEST.assign(age="old"), "Line 2 .* 'old' in column 'age'"),
        (TEST.assign(fate="unknown"), "Class 'unknown'"),
        (csv(TEST.drop(columns="No."), header=False), "has 5 columns"),
        ("age;fare;port;deck;fate\n40;1.200;Cork;A;lost", "thousands or decimals"),
    ],
    ids=range(7),
)
def test_what_does_not_match_is_named(run, save, content, message):
    with pytest.raises(skipscope.InputError, match=message):
        skipscope.evaluate(run, save(content))


def test_loaded_data_is_read_again_and_keeps_its_rows(run, save):
    table = TEST[TEST.port != "York"].iloc[:, ::-1].reset_index(drop=True)
    data = load_data(path := save(table), label="fate")
    path.unlink()
    loaded = skipscope.load_model(run.folder)
    assert skipscope.evaluate(loaded, data).loss == expected_loss(run, table)
    part = replace(data, train=data.train.subset(torch.tensor([5, 2])))
    assert skipscope.evaluate(run, part).loss == expected_loss(run, table.iloc[[5, 2]])
    sample = sample_batch(data, preprocessing=loaded.preprocessing)
    torch.testing.assert_close(sample.inputs.sort(0).values, expected_inputs(run, table).sort(0).values)


def test_data_that_was_changed_after_loading_is_never_replaced_by_its_file(run, save):
    data = load_data(save(TRAIN), label="fate")
    changed = replace(data, train=Tensors(data.train.inputs * 0, data.train.labels))
    assert len(skipscope.evaluate(run, changed).predictions.unique()) == 1
    data = load_data(save(TRAIN.iloc[:, ::-1]), label="fate")
    data.train.inputs.mul_(2)
    with pytest.raises(skipscope.InputError, match="cannot be read again"):
        skipscope.evaluate(run, data)


def test_fine_tuning_on_another_table_records_and_scales_its_columns(run, save):
    other = pd.DataFrame(np.random.default_rng(0).normal(500, 1, (30, 10))).add_prefix("x")
    path = save(other.assign(label=np.arange(30) % 3))
    tuned = skipscope.train(run.folder, path, **QUICK)
    assert tuned.preprocessing.mean == pytest.approx([500] * 10, abs=1)
    assert skipscope.evaluate(tuned, path).loss == pytest.approx(tuned.metrics["loss"])


def test_a_run_of_the_first_release_reads_its_table_as_it_did(save):
    """Its table has row numbers, points that could mark thousands, and the class NA."""
    expected = json.loads((RELEASED / "scores.json").read_text())
    result = skipscope.evaluate(RELEASED, RELEASED / "table.csv")
    assert (result.split, result.loss) == ("test", pytest.approx(expected["test"]))
    result = skipscope.evaluate(skipscope.load_model(RELEASED), RELEASED / "table.csv")
    assert result.loss == pytest.approx(expected["all"])

    later = "Nr;sales;label\n" + "".join(f"{row};0.5;EU\n" for row in range(10))
    for data in (save(later), load_data(save(later))):
        assert "cannot be checked" in skipscope.evaluate(RELEASED, data).notes[-1]
    with pytest.raises(skipscope.InputError, match="no record of its columns"):
        skipscope.evaluate(RELEASED, save("sales;label\n0.5;EU"))


def test_a_run_of_the_first_release_keeps_the_label_that_it_guessed(save):
    """Today any of these columns could be the label."""
    rows = "".join(f"{i % 3};{i % 4};{['EU', 'NA'][i % 2]}\n" for i in range(20))
    assert skipscope.evaluate(RELEASED, save("Nr;sales;region\n" + rows)).labels.tolist() == [0, 1] * 10


def test_a_bad_cell_in_the_first_row_of_a_later_table_makes_no_header(save):
    run = skipscope.train("mlp-2", save("".join(f"{i}.5,{'ab'[i % 2]}\n" for i in range(20))), **QUICK)
    with pytest.raises(skipscope.InputError, match=r"Line 1 .* '#DIV/0!'"):
        skipscope.evaluate(run, save("#DIV/0!,a\n1.5,b\n2.5,a"))


def test_a_run_of_the_first_release_resumes(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "run")
    run = skipscope.train("highway-1", RELEASED / "table.csv", out=folder, resume=True, epochs=3)
    assert len(run.history) == 3 and run.classes == ("EU", "NA")


def test_a_run_resumes_on_its_table_saved_another_way(run, save, tmp_path):
    losses = []
    for form in ("clean", "reversed"):
        folder = shutil.copytree(run.folder, tmp_path / form)
        again = skipscope.train("mlp-2", save(FORMS[form](TRAIN)), out=folder, resume=True, epochs=3)
        losses.append(again.metrics["loss"])
    assert losses[0] == losses[1]


def test_fine_tuning_on_the_same_columns_keeps_their_meaning(run, save, tmp_path):
    table = TEST[TEST.port != "York"]
    path, out = save(table.iloc[:, ::-1]), tmp_path / "tuned"
    tuned = skipscope.train(run.folder, path, out=out, **QUICK)
    assert tuned.preprocessing == run.preprocessing
    assert skipscope.evaluate(tuned, path, split="all").loss == expected_loss(tuned, table)
    assert len(skipscope.train(run.folder, path, out=out, resume=True, epochs=3).history) == 3

    renamed = save(TRAIN.rename(columns={"fate": "outcome"}))
    with pytest.raises(skipscope.InputError, match="lacks the label column 'fate'"):
        skipscope.train(run.folder, renamed, **QUICK)
    assert skipscope.train(run.folder, renamed, label="outcome", **QUICK).classes == run.classes
    with pytest.raises(skipscope.InputError, match=r"lacks columns .* train a new model"):
        skipscope.train(run.folder, save(TRAIN.drop(columns="age")), label="fate", **QUICK)
