"""Text and token ids as --data."""

import gzip
import json
import tracemalloc
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from typer.testing import CliRunner

from skipscope.cli.app import build
from skipscope.data.tokens import read_ids, read_text
from skipscope.errors import InputError
from skipscope.loading.batch_for_model import load_with_batch

TEXT = topics["specialnames"][:12_000]
IDS = np.frombuffer(TEXT.encode("ascii", "ignore"), np.uint8)
NETS = """
import torch.nn.functional as F
from torch import nn

class Scores(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(128, 16), nn.Linear(16, 128)

    def forward(self, tokens):
        return self.head(self.embedding(tokens))

class WithLoss(Scores):
    def forward(self, tokens, targets=None):
        scores = super().forward(tokens)
        if targets is None:
            return scores[:, -1:], None
        return scores, 2 * F.cross_entropy(scores.flatten(0, 1), targets.view(-1), ignore_index=-1)

class Pooled(Scores):
    def forward(self, tokens):
        return super().forward(tokens).mean(1)[:, :2]
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokens")
    (folder / "nets.py").write_text(NETS)
    (folder / "corpus.txt").write_text(TEXT, encoding="utf-8")
    IDS.astype("<u2").tofile(folder / "train.bin")
    np.save(folder / "stream.npy", IDS)
    np.save(folder / "rows.npy", IDS[:1000].reshape(-1, 20).astype(np.int32))
    return folder


@pytest.fixture(autouse=True)
def inside(files, monkeypatch):
    monkeypatch.chdir(files)


@pytest.fixture(scope="module")
def hub(files):
    """Saves a Llama and a BERT with a tokenizer of words, and a Llama without."""
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    trainer = tokenizers.trainers.WordLevelTrainer(vocab_size=128, special_tokens=["?", "<s>", "<mask>"])
    words.train_from_iterator([TEXT], trainer)
    words.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, mask_token="<mask>")
    sizes = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    bert = transformers.BertForMaskedLM(transformers.BertConfig(num_hidden_layers=1, **sizes))
    for name, model in (("llama", llama), ("bert", bert), ("bare", llama)):
        model.save_pretrained(files / name)
        if name != "bare":
            tokenizer.save_pretrained(files / name)
    return tokenizer


def run(line):
    return CliRunner().invoke(build(), line.split(), catch_exceptions=False)


def report(line):
    result = run(f"{line} --json --batch-size 8")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def batch_and_diagnosis(model, data):
    pair = load_with_batch(model, data=data, batch_size=8, device="cpu")
    return pair, report(f"diagnose {model} --data {data} --no-predict")


def is_part_of(rows, stream):
    return all(
        np.array(row, np.uint8).tobytes() in np.array(stream, np.uint8).tobytes() for row in rows.tolist()
    )


def test_a_text_is_tokenised_by_the_models_tokenizer_and_scored_by_its_loss(hub):
    pair, diagnosis = batch_and_diagnosis("hf:llama", "corpus.txt")
    assert pair.inputs.shape == (8, 32)
    assert (pair.inputs[:, 0] == 1).all()
    assert is_part_of(pair.inputs[:, 1:], hub(TEXT).input_ids)
    own = pair.loaded.model(pair.inputs, labels=pair.inputs).loss.item()
    assert (diagnosis["verdict"], diagnosis["measured"]["loss"]) == ("healthy", pytest.approx(own))


def test_a_model_that_sees_later_tokens_has_some_masked(hub):
    pair, diagnosis = batch_and_diagnosis("hf:bert", "corpus.txt")
    masked = pair.inputs == hub.mask_token_id
    assert torch.equal(masked, pair.labels != -100)
    assert 0.08 < masked.float().mean() < 0.22
    own = pair.loaded.model(pair.inputs, labels=pair.labels).loss.item()
    assert (diagnosis["verdict"], diagnosis["measured"]["loss"]) == ("healthy", pytest.approx(own))


@pytest.mark.parametrize("data", ["train.bin", "stream.npy", "rows.npy"])
@pytest.mark.parametrize(("model", "factor"), [("Scores", 1), ("WithLoss", 2)])
def test_the_targets_are_the_next_tokens(model, factor, data):
    pair, diagnosis = batch_and_diagnosis(f"nets.py:{model}", data)
    assert torch.equal(pair.inputs[:, 1:], pair.labels[:, :-1])
    assert is_part_of(torch.cat([pair.inputs[:, :1], pair.labels], 1), IDS)
    scores = pair.loaded.model.head(pair.loaded.model.embedding(pair.inputs))
    assert diagnosis["measured"]["loss"] == pytest.approx(
        factor * F.cross_entropy(scores.mT, pair.labels).item()
    )


def test_a_stored_mask_reaches_the_model_and_padding_has_no_target(hub):
    ids, mask = np.load("rows.npy"), np.arange(20) >= np.arange(50)[:, None] % 9
    np.savez("padded.npz", input_ids=ids * mask, attention_mask=mask, source=np.arange(50))
    pair, diagnosis = batch_and_diagnosis("hf:bare", "padded.npz")
    assert torch.equal(pair.inputs["attention_mask"], (pair.inputs["input_ids"] != 0).long())
    labels = pair.inputs["input_ids"].masked_fill(pair.inputs["attention_mask"] == 0, -100)
    own = pair.loaded.model(**pair.inputs, labels=labels).loss.item()
    assert (diagnosis["verdict"], diagnosis["measured"]["loss"]) == ("healthy", pytest.approx(own))
    assert "no argument for these arrays of padded.npz: source." in str(diagnosis["notes"])


def test_stored_classes_are_the_labels():
    ids = np.load("rows.npy")
    for masks in ({}, {"attention_mask": np.ones_like(ids)}):
        np.savez("classes.npz", input_ids=ids, y=np.where(ids[:, 0] > 100, "late", "early"), **masks)
        pair, diagnosis = batch_and_diagnosis("nets.py:Pooled", "classes.npz")
        assert torch.equal(pair.labels, (pair.inputs[:, 0] > 100).long())
        assert diagnosis["measured"]["loss"] > 0


def test_every_analysis_takes_token_ids():
    data = "--data train.bin --input-shape 12"
    trial = report(f"diagnose nets.py:WithLoss {data} --lr 0.03 --steps 12 --seeds 2 --no-predict")["trial"]
    assert trial["losses"][-1] < 0.9 * trial["losses"][0]
    assert report(f"predict nets.py:Scores {data}")["layers"][-1]["shape"] == [8, 12, 128]
    assert report(f"repair nets.py:WithLoss {data} --dry-run")["before"]["measured"]["loss"] > 9
    scored, pooled = report(f"compare nets.py:Scores nets.py:Pooled {data}")["diagnoses"]
    assert (scored["measured"]["loss"] > 4, pooled["measured"]["loss"]) == (True, None)


def test_a_text_file_that_is_a_table_is_read_as_one():
    rows = (f"{a},{b},{c},{'xy'[a % 2]}" for a, b, c in IDS[:300].reshape(-1, 3))
    Path("table.txt").write_text("\n".join(["first,second,third,label", *rows]))
    Path("table.csv").write_bytes(Path("table.txt").read_bytes())
    for model in ("mlp-2", "nets.py:Pooled"):
        text, table = (
            report(f"diagnose {model} --data table.{each} --no-predict") for each in ("txt", "csv")
        )
        assert text["measured"]["loss"] > 0
        assert text["measured"] == table["measured"]


@pytest.mark.parametrize(
    ("dtype", "highest", "vocabulary", "doubt"),
    [
        ("uint16", 50_256, 50_257, ""),
        ("uint16", 3, 4, ""),
        ("uint32", 128_000, 128_256, "also fits the vocabulary as uint16"),
        ("uint32", 50_256, 50_257, "also fits the vocabulary as uint16"),
        ("uint64", 50_256, 50_257, "also fits the vocabulary as uint32"),
        ("uint16", 50_256, 128_256, "cannot hold all of the model's 128,256 ids"),
    ],
)
def test_the_vocabulary_decides_the_type_of_a_binary_file(dtype, highest, vocabulary, doubt, tmp_path):
    ids = np.random.default_rng(0).integers(highest + 1, size=1000).astype(dtype)
    ids.tofile(tmp_path / "ids.bin")
    tokens = read_ids(tmp_path / "ids.bin", vocabulary)
    assert np.array_equal(tokens.ids, ids)
    assert f"1,000 token ids of type {dtype}." in tokens.notes[0]
    assert doubt in tokens.notes[0]
    assert ("If that is wrong" in tokens.notes[0]) == bool(doubt)


def test_a_header_is_not_read_as_ids(tmp_path):
    header = np.array([20240520, 1, len(IDS), *[0] * 253], "<i4")
    (tmp_path / "ids.bin").write_bytes(header.tobytes() + IDS.astype("<u2").tobytes())
    assert np.array_equal(read_ids(tmp_path / "ids.bin", 50_257).ids, IDS)


def test_wide_ids_of_a_larger_vocabulary_are_not_read_as_narrow_ones(tmp_path):
    np.arange(100_000, 101_000, dtype="<u4").tofile(tmp_path / "ids.bin")
    with pytest.raises(InputError, match="go up to 100,999 as uint32"):
        read_ids(tmp_path / "ids.bin", 50_257)


@pytest.mark.parametrize("name", ["large.bin", "large.npy"])
def test_a_large_file_of_ids_is_not_read_whole(name, tmp_path):
    count, path = 2**28, tmp_path / name
    opener = np.lib.format.open_memmap if name.endswith("npy") else np.memmap
    opener(path, mode="w+", dtype="<u2", shape=(count,))[: len(IDS)] = IDS  # the rest takes no room on disk
    tracemalloc.start()
    try:
        pair = load_with_batch("nets.py:Scores", data=str(path), device="cpu")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (pair.inputs.shape, peak < count // 16) == ((32, 32), True)


def test_a_large_text_is_sampled_from_all_over_in_whole_characters(tmp_path):
    (tmp_path / "large.txt").write_text("".join(each * 400_001 for each in "aé語😀"), encoding="utf-8")
    ids = read_text(tmp_path / "large.txt", lambda text: list(map(ord, text))).ids
    assert set(ids) == set(map(ord, "aé語😀"))
    assert len(ids) < 2**19


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", b"\xef\xbb\xbfone\r\ntwo\r\n"),
        ("a.txt", b"one\rtwo\r"),
        ("a.txt.gz", gzip.compress(b"one\ntwo\n", mtime=0)),
    ],
    ids=["Windows", "old Mac", "compressed"],
)
def test_a_text_is_the_same_however_it_was_saved(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert bytes(read_text(tmp_path / name, lambda text: list(map(ord, text))).ids.tolist()) == b"one\ntwo\n"


@pytest.mark.parametrize(
    ("model", "name", "content", "message"),
    [
        ("nets.py:Scores", "prose.txt", TEXT.encode(), "has no tokenizer with which to read"),
        ("hf:bare", "prose.txt", TEXT.encode(), "has no tokenizer with which to read"),
        ("hf:llama", "wide.txt", TEXT.encode("utf-16"), "is not UTF-8 text"),
        ("hf:llama", "empty.txt", b"", "holds 0 tokens, which are too few"),
        ("nets.py:Scores", "odd.bin", b"abc", "no series of token ids"),
        ("nets.py:Scores", "short.bin", b"a\0b\0", "too few for two sequences of 32"),
        (
            "nets.py:Scores",
            "other.bin",
            b"ab" * 99,
            "ids from 0 to 127, but those of other.bin go up to 25,185",
        ),
        ("nets.py:Scores", "other.npy", np.arange(-1, 64), "gives the id -1"),
        ("mlp-2", "corpus.txt", None, "read as a table, since the model does not start with an embedding"),
        ("mlp-2", "train.bin", None, "for a model that starts with an embedding"),
    ],
    ids=lambda each: each if isinstance(each, str) and "." in each[-4:] else "",
)
def test_a_file_that_does_not_suit_the_model_is_refused(model, name, content, message, request):
    if model.startswith("hf:"):
        request.getfixturevalue("hub")
    if content is not None:
        np.save(name, content) if name.endswith("npy") else Path(name).write_bytes(content)
    result = run(f"diagnose {model} --data {name}")
    assert result.exit_code == 2
    assert message in result.stderr
