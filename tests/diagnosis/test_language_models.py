"""Faults of a small GPT, most of which one pass shows with no optimiser."""

import math
import os
from pydoc_data.topics import topics
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import skipscope

WIDTH, CONTEXT, LETTERS = 64, 32, 96


class Block(nn.Module):
    def __init__(self, form, depth):
        super().__init__()
        self.form, self.norms = form, nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        for layer in (self.qkv, self.out, self.mlp[0], self.mlp[2]):
            last = layer.out_features == WIDTH
            nn.init.normal_(layer.weight, std=0.02 / math.sqrt(2 * depth) if last else 0.02)
            nn.init.zeros_(layer.bias)

    def attend(self, x):
        queries, keys, values = self.qkv(x).chunk(3, -1)
        scores = queries @ keys.mT / math.sqrt(WIDTH)
        if self.form != "no mask":
            scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
        mixed = self.out(scores.softmax(-2 if self.form == "softmax over queries" else -1) @ values)
        return mixed.detach() if self.form == "detached" else mixed

    def forward(self, x):
        for norm, branch in zip(self.norms, (self.attend, self.mlp), strict=True):
            if self.form == "no skips":
                x = branch(norm(x))
            elif self.form == "DeepNorm":
                x = norm(2.6 * x + branch(x))
            else:
                x = norm(x + branch(x)) if self.form == "post-norm" else x + branch(norm(x))
        return x


class GPT(nn.Module):
    def __init__(self, form="", depth=4):
        super().__init__()
        self.letters, self.places = (nn.Parameter(0.02 * torch.randn(n, WIDTH)) for n in (LETTERS, CONTEXT))
        blocks = [Block(form, depth) for _ in range(depth)]
        self.blocks, self.norm = blocks if form == "list" else nn.ModuleList(blocks), nn.LayerNorm(WIDTH)

    def forward(self, tokens, targets=None):
        x = F.embedding(tokens, self.letters) + self.places
        for block in self.blocks:
            x = block(x)
        logits = F.linear(self.norm(x), self.letters)
        return logits, None if targets is None else F.cross_entropy(logits.flatten(0, 1), targets.flatten())


@pytest.fixture(scope="module")
def batches():
    text = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")[:60_000]
    windows = (torch.tensor(list(text)) - 32).unfold(0, CONTEXT + 1, CONTEXT)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    return [(each[:, :-1], each[:, 1:]) for each in windows.split(16)[:-1]]


def findings(model, inputs, **options):
    return skipscope.diagnose(model, inputs, predict=False, **options).findings


@pytest.mark.parametrize(("form", "depth"), [("", 4), ("", 24), ("post-norm", 4), ("DeepNorm", 16)])
def test_a_sound_one_has_no_finding(form, depth, batches):
    assert not findings(GPT(form, depth), batches[0])


@pytest.mark.parametrize(
    ("form", "depth", "code", "words"),
    [
        ("no skips", 4, "token_collapse", "become alike"),
        ("no skips", 6, "token_collapse", "become alike"),
        ("post-norm", 24, "token_collapse", "post-norm"),
        ("list", 4, "not_updated", "48 of the 52"),
        ("detached", 4, "stuck", "the detach in blocks.3"),
        ("no mask", 1, "label_leak", "1 position later"),
        ("softmax over queries", 4, "label_leak", "1 position later"),
    ],
)
def test_a_fault_is_named_without_an_optimiser(form, depth, code, words, batches):
    (finding,) = findings(GPT(form, depth), batches[0])
    assert (finding.code, finding.severity != "note") == (code, True)
    assert words in finding.message


def test_a_frozen_model_cannot_learn(batches):
    (finding,) = findings(GPT().requires_grad_(False), batches[0])
    assert (finding.code, finding.severity) == ("not_updated", "failing")


def test_a_batch_with_no_valid_target_is_named(batches):
    tokens, targets = batches[0]
    (finding,) = findings(GPT(), (tokens, torch.full_like(targets, -100)))
    assert (finding.code, finding.severity) == ("bad_data", "failing")


def test_labels_alone_show_a_missing_mask(batches):
    tokens, targets = batches[0]
    assert [each.code for each in findings(GPT("no mask", 1), tokens, labels=targets)] == ["label_leak"]


def test_a_model_that_collapsed_in_training_is_not_healthy(batches):
    model = GPT("post-norm")
    optimizer = torch.optim.AdamW(model.parameters(), 2e-2, betas=(0.9, 0.95))
    for batch in batches[:80]:
        optimizer.zero_grad()
        model(*batch)[1].backward()
        optimizer.step()
    assert findings(model, batches[0])[0].code in ("token_collapse", "collapse")


def test_a_long_run_is_not_blamed_for_starting_at_the_letters_frequencies(batches):
    model = GPT(depth=2)
    optimizer = torch.optim.AdamW(model.parameters(), 6e-4)
    assert not findings(model, DataLoader(batches, batch_size=None), optimizer=optimizer, steps=5000)


def test_a_library_model_is_given_its_labels_and_may_have_batches_of_any_length(batches):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=LETTERS, **sizes))
    items = [
        dict.fromkeys(["input_ids", "labels"], each[:, : 20 + i % 7]) for i, (each, _) in enumerate(batches)
    ]
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    diagnosis = skipscope.diagnose(
        model, DataLoader(items, batch_size=None), optimizer=optimizer, predict=False
    )
    assert diagnosis.verdict == "healthy"
    assert diagnosis.trial.losses[0] == pytest.approx(model(**items[0]).loss.item())
    counts = torch.cat([each["labels"].flatten() for each in items]).bincount()
    entropy = torch.special.entr(counts / counts.sum()).sum().item()
    assert torch.tensor(diagnosis.trial.constant_losses).mean().item() == pytest.approx(entropy, rel=0.03)


def library_model(kind="Llama", **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=LETTERS, num_key_value_heads=2, **sizes, **options
    )
    return getattr(transformers, f"{kind}ForCausalLM")(config)


class PassesOn(nn.Module):
    """As the wrappers for adapters do."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *args, **kwargs):
        return self.model(*args, **kwargs)


def after_mixed_precision(folder):
    pytest.importorskip("accelerate")
    from accelerate.state import AcceleratorState
    from transformers import Trainer, TrainingArguments

    model, tokens = library_model(use_cache=False), torch.arange(16).view(2, 8)
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
    with mock.patch.dict(os.environ):
        try:
            arguments = TrainingArguments(folder, max_steps=1, use_cpu=True, bf16=True, **quiet)
            Trainer(model, arguments, train_dataset=[{"input_ids": x, "labels": x} for x in tokens]).train()
        finally:
            AcceleratorState._reset_state(True)
    return model


MODELS = {
    "plain": lambda folder: library_model(pad_token_id=0),
    "wrapped": lambda folder: PassesOn(library_model()),
    "experts": lambda folder: library_model("Mixtral", num_local_experts=4, output_router_logits=True),
    "after Trainer": after_mixed_precision,
}


@pytest.mark.parametrize("name", MODELS)
def test_a_library_models_own_loss_is_used_on_a_padded_batch_in_any_form(name, batches, tmp_path):
    model, tokens = MODELS[name](tmp_path), batches[0][0][:8, :16] + 1
    mask = (torch.arange(16) >= torch.arange(8)[:, None]).long()
    inputs, labels = {"input_ids": tokens * mask, "attention_mask": mask}, tokens.masked_fill(mask == 0, -100)
    batch = inputs | {"labels": labels}
    loader = DataLoader([{key: each[row] for key, each in batch.items()} for row in range(8)], 8)
    own = pytest.approx(model(**batch).loss.item(), rel=1e-5)
    assert skipscope.measure(model, batch).loss == own
    assert skipscope.measure(model, loader).loss == own
    assert skipscope.measure(model, inputs, labels=labels).loss == own
    diagnosis = skipscope.diagnose(model, inputs, labels=labels, predict=False)
    assert (diagnosis.verdict, diagnosis.measured.loss) == ("healthy", own)
    repair = skipscope.repair(model, loader)
    assert (repair.before.verdict, repair.before.measured.loss) == ("healthy", own)


def test_labels_that_are_shifted_already_are_not_shifted_again(batches):
    model, (tokens, targets) = library_model(), batches[0]
    expected = F.cross_entropy(model(tokens).logits.mT, targets).item()
    assert skipscope.measure(model, tokens, labels=targets).loss == pytest.approx(expected)
