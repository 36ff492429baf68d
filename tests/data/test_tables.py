import gzip

import numpy as np
import pandas as pd
import pytest

from skipscope import InputError
from skipscope.data import load_data

CLEAN = "length,mass,kind\n1.5,1200.25,cat\n-2,3,dog\n0.125,4,cat\n7,5.5,dog\n"
HEADER, ROWS = CLEAN.split("\n", 1)
FORMS = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", "   "),
    "padded": CLEAN.replace(",", " , "),
    "decimal commas": "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
    "thousands": CLEAN.replace("1200.25", '"1,200.25"'),
    "title": "Pets,,\nExported,today,\n,,\n" + CLEAN,
    "comment": "# length, mass, and kind\n" + CLEAN,
    "blank rows": "\n" + CLEAN.replace("dog\n", "dog\n\n,,\n"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "no header": ROWS,
    "header repeated": CLEAN.replace("0.125", f"{HEADER}\n0.125"),
    "letter case": CLEAN.replace("4,cat", "4,Cat"),
    "remarks": "".join(f"{row},remark {n}\n" for n, row in enumerate(CLEAN.split())),
    "row numbers": f",{HEADER}\n" + "".join(f"{n},{row}\n" for n, row in enumerate(ROWS.split())),
}


def read(tmp_path, text, suffix=""):
    (tmp_path / "pets.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    return load_data(f"{tmp_path / 'pets.csv'}{suffix}")


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_table(tmp_path, form):
    data = read(tmp_path, FORMS[form])
    assert data.train.inputs.tolist() == [[1.5, 1200.25], [-2, 3], [0.125, 4], [7, 5.5]]
    assert (data.classes, data.train.labels.tolist()) == (("cat", "dog"), [0, 1, 0, 1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("1200.25", '"1,200"'), "Line 2 .* thousands or decimals"),
        (CLEAN.replace("0.125", "about 1"), "Line 4 .* 'about 1' in column 'length'"),
        (CLEAN.replace("0.125", "inf"), "Line 4"),
        (CLEAN.replace("3,dog", "3,"), "Line 3 .* nothing in the label"),
        (CLEAN.replace("0.125", "0,125"), "Line 4 .* more cells"),
        ("0,5,1\n1,6,0\n0,7,1\n1,8,0\n", "could be the label"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (HEADER, "no rows"),
        (HEADER + "\n" + ROWS * 100 + "1,2,3,cat\n", "Line 402 .* more cells"),
        (HEADER + "\n" + ROWS * 100 + "1,2,3,4,cat\n", "Line 402 .* more cells"),
        ("", "no table"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_ambiguous_or_broken_tables_name_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_a_named_label_categories_gaps_and_free_text(tmp_path):
    text = "name,Grade,size,colour\nA,10,1,red\nB,2,NA,blue\nC,10,3,red\nD,2,8,blue\n"
    data = read(tmp_path, text, ":grade")
    assert data.classes == ("2", "10")
    assert data.train.inputs.tolist() == [[1, 0, 1], [3, 1, 0], [3, 0, 1], [8, 1, 0]]
    assert "'name'" in data.notes[0] and "median in 'size'" in data.notes[1]
    with pytest.raises(InputError, match=r"no column 'mark'.*'Grade'"):
        read(tmp_path, text, ":mark")


def test_rows_of_pixels_become_images(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(4, 256))
    header = ",".join(["label", *(f"pixel{n}" for n in range(256))])
    np.savetxt(tmp_path / "d.csv.gz", np.c_[[0, 1, 0, 1], pixels], "%d", ",", header=header, comments="")
    assert np.array_equal(load_data(tmp_path / "d.csv.gz").train.inputs, pixels.reshape(4, 1, 16, 16))


def test_a_column_to_regress_on_is_neither_class_nor_feature(tmp_path):
    data = read(tmp_path, "a,b,target\n1,2,0.5\n3,4,1.25\n5,6,7\n")
    assert data.train.inputs.tolist() == [[1, 2], [3, 4], [5, 6]]
    assert data.train.labels is None and "left out" in data.notes[0]


def numbered(header, row, count=30):
    return "\n".join([header, *map(row, range(1, count + 1))])


@pytest.mark.parametrize(
    ("separator", "cells", "expected"),
    [
        (";", ["950", "1.200", "12.500"], "Line 3 .* '1.200' .* thousands or decimals"),
        (";", ["1.000", "2.000", "12.000"], "Line 2 .* thousands or decimals"),
        (";", ["950"] * 300 + ["1.200"], "Line 302 .* thousands or decimals"),
        ("\t", ["950", "1.200", "12.500"], "thousands or decimals"),
        (";", ["950", "1.200", "12.500,5"], [950, 1200, 12500.5]),
        (";", ["950", "1.200", "1.250.000"], [950, 1200, 1250000]),
        (";", ["950", "1.250", "0.125"], [950, 1.25, 0.125]),
        ("\t", ["9.500", "1.250", "12.500"], [9.5, 1.25, 12.5]),
        (",", ["950", "1.250", "12.500"], [950, 1.25, 12.5]),
    ],
)
def test_points_that_could_mark_thousands(tmp_path, separator, cells, expected):
    text = "\n".join([f"sales{separator}label", *(f"{cell}{separator}a" for cell in cells)])
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            read(tmp_path, text)
    else:
        assert read(tmp_path, text).train.inputs[:, 0].tolist() == expected


@pytest.mark.parametrize(
    ("values", "kept"),
    [
        (range(1, 201), False),
        (range(1091, 891, -1), False),
        (np.random.default_rng(0).permutation(1000)[:200], False),
        (np.random.default_rng(0).integers(200, size=200), True),
        (np.random.default_rng(0).choice(10**7, 200, replace=False), True),
        (np.arange(200) + 0.5, True),
    ],
)
def test_row_numbers_are_known_by_their_values(tmp_path, values, kept):
    data = read(tmp_path, numbered("Nr,x,label", lambda i: f"{values[i - 1]},{i % 7},{'ab'[i > 99]}", 200))
    assert data.shape == (1 + kept,)
    assert ("left out: 'Nr'" in " ".join(data.notes)) != kept


@pytest.mark.parametrize(
    ("name", "cell", "note"),
    [
        ("Case", lambda i: 10 * i, "are kept"),
        ("No", lambda i: i - (i == 7), "left out"),
        ("No", lambda i: "" if i == 7 else i, "left out"),
        ("patient_id", lambda i: 7919 * i % 10_007, "left out"),
        ("OrderID", lambda i: 7919 * i % 10_007, "left out"),
        ("Case", lambda i: i * i, "are kept"),
        ("acid", lambda i: 7919 * i % 10_007, None),
    ],
)
def test_other_kinds_of_row_numbers(tmp_path, name, cell, note):
    data = read(tmp_path, numbered(f"{name},x,label", lambda i: f"{cell(i)},{i % 7},{'ab'[i > 15]}"))
    assert data.shape == (1 if note == "left out" else 2,)
    assert f"{note}: {name!r}" in data.notes[0] if note else not data.notes


@pytest.mark.parametrize("header", ["400,410,420,430", "0,1,2,3"])
def test_a_header_can_be_all_numbers(tmp_path, header):
    data = read(tmp_path, numbered(header, lambda i: f"0.{i},{i % 4}.5,{i % 5}.5,{i % 2}"))
    assert (len(data.train), data.classes) == (30, ("0", "1"))


def test_a_table_of_names_needs_no_header(tmp_path):
    rows = [f"{'abc'[i % 3]},{'uv'[i % 5 > 1]},{'xy'[i % 2]}" for i in range(60)]
    data = read(tmp_path, "\n".join(rows), ":3")
    assert data.train.labels.tolist() == [0, 1] * 30


@pytest.mark.parametrize("separator", " ,\t")
def test_the_header_that_numpy_writes(tmp_path, separator):
    table = np.c_[np.arange(12) % 2, np.arange(12) / 8, np.arange(12) % 3]
    np.savetxt(tmp_path / "t.txt", table, delimiter=separator, header=separator.join(["label", "a", "b"]))
    data = load_data(tmp_path / "t.txt")
    assert np.array_equal(data.train.inputs, table[:, 1:]) and np.array_equal(data.train.labels, table[:, 0])


def test_a_row_of_totals_gets_a_note(tmp_path):
    data = read(tmp_path, numbered("x,label", lambda i: f"{i}.5,{'ab'[i % 2]}") + "\n480,Total")
    assert "only one row: 'Total'" in data.notes[0] and "line 32" in data.notes[0]


def test_numbers_among_words_get_a_note(tmp_path):
    data = read(tmp_path, numbered("x,label", lambda i: f"{'None' if i % 4 else i / 8},{'ab'[i % 2]}"))
    assert "'x' is read as categories" in data.notes[0]


@pytest.mark.parametrize("gap", ["<NA>", "None", "NAN", "n.a."])
def test_a_class_that_may_be_a_gap_gets_a_note(tmp_path, gap):
    data = read(tmp_path, numbered("x,label", lambda i: f"{i}.5,{['a', 'b', gap][i % 3]}"))
    assert f"may mark a gap are taken as classes: {gap!r}" in data.notes[0]


@pytest.mark.parametrize("header", ["400,410,420,type", "3.5,90,7,species", "0.1,0.2,0.3,type"])
def test_numbers_can_be_a_header(tmp_path, header):
    data = read(tmp_path, numbered(header, lambda i: f"0.{i},0.{i % 4},0.{i % 5},{'ab'[i % 2]}"))
    assert (len(data.train), data.classes) == (30, ("a", "b"))
    assert "Line 1 is taken as the header" in data.notes[-1]


def measured(i):
    return f"0.{i},0.{i % 4},0.{i % 5},{'ab'[i % 2]}"


def counted(i):
    return f"{i % 3},{i % 4},{i % 5},{i % 7}"


@pytest.mark.parametrize(
    ("first", "row"),
    [
        ("0.3,0.1,0.2,c", measured),
        ("#DIV/0!,#VALUE!,#REF!,a", measured),
        ("#DIV/0!,1,2,3", counted),
        ("none,1,4,0", counted),
        ("0,1,2,3", counted),
        ("70,90,80,50", counted),
    ],
)
def test_a_first_row_that_is_partly_unlike_the_others_is_refused(tmp_path, first, row):
    with pytest.raises(InputError, match=r"Line 1 .* could be a header or a row of data"):
        read(tmp_path, numbered(first, row))


def test_the_name_or_the_number_of_the_label_settles_the_first_row(tmp_path):
    text = numbered("0.3,0.1,0.2,c", measured)
    assert read(tmp_path, text, ":4").classes == ("a", "b", "c")
    assert read(tmp_path, text, ":C").classes == ("a", "b")
    with pytest.raises(InputError, match=r"Line 1 .* 'none' in column '1'"):
        read(tmp_path, numbered("none,1,3,0", counted), ":4")


@pytest.mark.parametrize("cell", ["#DIV/0!", "n.a.", "<0.1"])
def test_a_bad_cell_in_the_first_row_is_refused_as_in_any_other(tmp_path, cell):
    with pytest.raises(InputError, match=f"Line 1 .* '{cell}' in column '1'"):
        read(tmp_path, numbered(f"{cell},0.1,0.2,a", measured))


def test_a_class_that_is_called_target_makes_no_header(tmp_path):
    data = read(tmp_path, numbered("0.5,target", lambda i: f"0.{i},{['target', 'noise'][i % 2]}"))
    assert len(data.train) == 31


COLUMNS = {
    "name": lambda i: "abc"[i % 3],
    "flag": lambda i: i % 5 // 3,
    "age": lambda i: 18 + 7 * i % 50,
    "size": lambda i: i % 9 / 8,
    "remark": lambda i: f"remark {i}",
}


def table_of(layout):
    """From words such as "size name=class", for a column of each kind under its own name or another."""
    kinds, names = zip(*((word.split("=")[0], word.split("=")[-1]) for word in layout.split()), strict=True)
    return numbered(",".join(names), lambda i: ",".join(str(COLUMNS[kind](i)) for kind in kinds), 200)


@pytest.mark.parametrize(
    ("layout", "label"),
    [
        ("age size name", "name"),
        ("age size flag remark", "flag"),
        ("name flag=Target size", "Target"),
        ("name=class size flag", "class"),
        ("name size flag=y", "y"),
        ("size age", None),
    ],
)
def test_a_label_is_taken_by_its_name_or_as_the_only_classes_and_last(tmp_path, layout, label):
    found = read(tmp_path, table_of(layout)).table.label
    assert (found and found.name) == label
    assert read(tmp_path, table_of(layout).replace(",", ";").replace(".", ",")).table.label == found


@pytest.mark.parametrize(
    ("layout", "rivals"),
    [
        ("name size flag", "'name', 'flag'"),
        ("size flag name", "'flag', 'name'"),
        ("name size age", "'name'"),
        ("flag name=class size flag=alone", "'flag', 'class', 'alone'"),
        ("size=x flag=y name", "'y', 'name'"),
        ("name=label size flag=target", "'label', 'target'"),
    ],
)
def test_any_other_label_must_be_named(tmp_path, layout, rivals):
    with pytest.raises(InputError, match=f"{rivals} of .* could be the label.*pets.csv:COLUMN"):
        read(tmp_path, table_of(layout))
    assert read(tmp_path, table_of(layout), ":").train.labels is None


@pytest.mark.parametrize("classes", ["ab", "01"])
@pytest.mark.parametrize("gap", ["NA", "?", "null"])
def test_a_word_for_a_gap_is_no_class(tmp_path, classes, gap):
    with pytest.raises(InputError, match=r"Line 4 .* nothing in the label"):
        read(tmp_path, numbered("x,label", lambda i: f"{i}.5,{gap if i == 3 else classes[i % 2]}"))


def test_a_first_row_with_a_gap_is_no_title(tmp_path):
    data = read(tmp_path, "1.5,,cat\n" + ROWS)
    assert data.train.inputs[0].tolist() == [1.5, 4.75] and len(data.train) == 5


def test_minus_is_a_class_beside_plus(tmp_path):
    assert read(tmp_path, numbered("x,label", lambda i: f"{i}.5,{'+-'[i % 2]}")).classes == ("+", "-")


def test_merged_spellings_get_a_note(tmp_path):
    data = read(tmp_path, numbered("x,label", lambda i: f"{i}.5,{'aAab'[i % 4]}"))
    assert data.classes == ("a", "b") and "'A' is read as 'a'" in data.notes[0]


def test_codes_among_numbers_are_left_out_or_are_categories(tmp_path):
    def row(i):
        return f"{i % 2},{'A/5 ' * (i % 4 == 0)}{21000 + i},{['0', '1', '2', '3+'][i % 4]}"

    data = read(tmp_path, numbered("label,Ticket,Children", row))
    assert data.train.inputs.tolist() == np.eye(4)[np.arange(1, 31) % 4].tolist()
    assert "left out: 'Ticket'" in data.notes[0] and "'Children' is read as categories" in data.notes[1]


@pytest.mark.parametrize("seed", range(5))
def test_a_table_of_many_chunks_is_what_pandas_makes_of_it(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("skipscope.data.tables.columns.CHUNK_ROWS", (64, 64))
    monkeypatch.setattr("skipscope.data.archives.MAX_KEPT_BYTES", 0)
    random, late = np.random.default_rng(seed), np.arange(400) > 250
    table = pd.DataFrame(
        {
            "growing": np.where(late, random.normal(0, 1e4, 400), random.integers(9, size=400)),
            "gaps": pd.Series(random.integers(-5, 300, 400), dtype="Int64").mask(
                late & (random.random(400) < 0.2)
            ),
            "town": np.where(late, random.choice(["a, b", 'c "d"', "e\nf"], 400), "g"),
            "label": random.integers(3, size=400),
        }
    )
    table.to_csv(path := tmp_path / "t.csv.gz", index=False, sep=",;\t|,"[seed], na_rep=["", "NA"][seed % 2])
    expected = pd.get_dummies(table.drop(columns="label").astype({"gaps": float}))
    data = load_data(path)
    np.testing.assert_allclose(data.train.inputs, expected.fillna(expected.median()).astype(float), 1e-6)
    assert data.train.labels.tolist() == table.label.tolist()


def test_a_packed_table_past_the_limit_is_refused_from_its_first_part(tmp_path, monkeypatch):
    monkeypatch.setattr("skipscope.data.archives.MAX_BYTES", 2**24)
    rows = np.random.default_rng(0).integers(10, size=(2**14, 32))
    part = gzip.compress(pd.DataFrame(rows).to_csv(index=False, header=False).encode(), 1)
    (tmp_path / "t.csv.gz").write_bytes(part * 4 + bytes(range(256)) * (len(part) // 16))
    with pytest.raises(InputError, match="the limit for data in memory"):  # before the damage is reached
        load_data(tmp_path / "t.csv.gz")
