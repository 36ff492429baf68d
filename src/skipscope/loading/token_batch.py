"""Batches of a text or of token ids, with the targets that a language model is trained on."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader

from skipscope.capture.batch_reader import BatchReader
from skipscope.data.sampling import lazy_loader
from skipscope.data.tokens import (
    LABEL_KEY,
    MASK_KEY,
    Ids,
    Tokens,
    is_mostly_numbers,
    is_text,
    read_ids,
    read_text,
)
from skipscope.errors import InputError, first_few
from skipscope.loading.token_targets import TargetFinder, Targets, with_targets
from skipscope.measurement.loss import IGNORED
from skipscope.models.building import Loaded
from skipscope.models.tokenizer import Tokenizer, find_tokenizer

LENGTH = 32
"""The tokens in a sequence by default. Scores for a large vocabulary take much memory."""
_MOST_BATCHES = 256


@dataclass(frozen=True)
class _Sequences:
    """Reads the examples with given numbers: rows, or the windows into which one long sequence is cut."""

    path: Path
    tokens: Tokens
    length: int
    vocabulary: int
    keywords: list[str]
    """Those of the other arrays for which the model has an argument."""
    first_keyword: str
    frame: tuple[list[int], list[int]]
    targets: Targets = Targets.NONE
    mask_id: int | None = None

    @property
    def step(self) -> int:
        return max(self.length - sum(map(len, self.frame)), 1)

    def __len__(self) -> int:
        ids = self.tokens.ids
        return len(ids) if ids.ndim == 2 else max(len(ids) - 1, 0) // self.step

    def __call__(self, numbers: Tensor) -> tuple[Any, Tensor | None]:
        chosen = numbers.numpy()
        ids, following = self._ids(chosen)
        used = {*self.keywords, MASK_KEY, LABEL_KEY} & self.tokens.arrays.keys()
        arrays = {key: self._rows(self.tokens.arrays[key], chosen) for key in used}
        real = arrays[MASK_KEY] != 0 if MASK_KEY in arrays else torch.ones_like(ids, dtype=torch.bool)
        following[:, :-1].masked_fill_(~real[:, 1:], IGNORED)
        if self.targets is Targets.MASKED:
            real &= ~torch.isin(ids, torch.tensor([*self.frame[0], *self.frame[1]], dtype=torch.long))
        ids, labels = with_targets(ids, real, following, self.targets, self.mask_id, int(chosen[0]))
        labels = arrays.get(LABEL_KEY, labels)
        others = {key: arrays[key] for key in self.keywords}
        return {self.first_keyword: ids, **others} if others else ids, labels

    def _ids(self, chosen: Ids) -> tuple[Tensor, Tensor]:
        """The sequences, and the token after each of their tokens."""
        if self.tokens.ids.ndim == 2:
            ids = self._checked(self.tokens.ids[chosen, : self.length + 1])
            if self.targets is Targets.NEXT and 2 < ids.shape[1] <= self.length and not self.tokens.arrays:
                return ids[:, :-1], ids[:, 1:].clone()  # not every model takes `IGNORED` as a label
            return ids[:, : self.length], F.pad(ids, (0, 1), value=IGNORED)[:, 1:][:, : self.length]
        windows = self._checked(self.tokens.ids[chosen[:, None] * self.step + np.arange(self.step + 1)])
        before, after = (torch.tensor(each, dtype=torch.long).expand(len(chosen), -1) for each in self.frame)
        framed = torch.cat([before, windows[:, :-1], after, windows[:, -1:]], 1)
        return framed[:, :-1].contiguous(), framed[:, 1:].clone()

    def _rows(self, array: Ids, chosen: Ids) -> Tensor:
        rows = array[chosen, : self.length] if array.shape == self.tokens.ids.shape else array[chosen]
        return torch.from_numpy(rows.astype(np.float32 if rows.dtype.kind == "f" else np.int64))

    def _checked(self, ids: Ids) -> Tensor:
        if (outside := ids[(ids < 0) | (ids >= self.vocabulary)]).size:
            raise InputError(
                f"The model takes token ids from 0 to {self.vocabulary - 1:,}, but {self.path} gives the id "
                f"{int(outside.max()):,}. Use the tokenizer that belongs to the model."
            )
        return torch.from_numpy(ids.astype(np.int64))


def sample_tokens(
    loaded: Loaded,
    path: Path,
    *,
    weights: str | None,
    length: int | None,
    size: int,
    seed: int,
    with_labels: bool,
) -> tuple[DataLoader[Any], list[str]] | None:
    """A loader of inputs and labels, and notes. None for a table of ids in a text file."""
    assert loaded.vocabulary
    tokenizer = cache(lambda: find_tokenizer(loaded, weights))
    frame: tuple[list[int], list[int]] = [], []
    if not is_text(path):
        tokens = read_ids(path, loaded.vocabulary)
    elif found := tokenizer():
        tokens, frame = _tokenised(path, found), found.frame
    elif is_mostly_numbers(path):
        return None
    else:
        raise InputError(
            f"{loaded.name} has no tokenizer with which to read {path}. Tokenise the text yourself, and pass "
            "the ids as a .npy or .bin file. Only a model from Hugging Face brings its own tokenizer."
        )
    arguments = list(BatchReader(loaded.model, None, None).parameters)
    usual = tokens.ids.shape[1] if tokens.ids.ndim == 2 else (loaded.input_shape or (LENGTH,))[0]
    taken = [key for key in tokens.arrays if key in arguments[1:] and key != LABEL_KEY]
    sequences = _Sequences(path, tokens, length or usual, loaded.vocabulary, taken, arguments[0], frame)
    _require_two_sequences(sequences)
    parts = _shuffled_batches(len(sequences), size, seed)
    notes = [*tokens.notes]
    if unused := [key for key in tokens.arrays if key not in (*taken, LABEL_KEY)]:
        notes.append(f"The model has no argument for these arrays of {path.name}: {first_few(unused)}.")
    if with_labels and LABEL_KEY not in tokens.arrays:
        inputs, _ = sequences(parts[0][:2])
        ids = inputs[arguments[0]] if taken else inputs
        finder = TargetFinder(loaded.model, inputs, ids, loaded.vocabulary)
        sequences = replace(sequences, targets=finder.targets())
        if sequences.targets is Targets.NEXT and finder.looks_ahead() and (found := tokenizer()):
            masked = replace(sequences, targets=Targets.MASKED, mask_id=found.mask_id)
            sequences = sequences if found.mask_id is None else masked
        notes.append(sequences.targets.value)
    return lazy_loader(sequences, parts), notes


def _tokenised(path: Path, tokenizer: Tokenizer) -> Tokens:
    note = f"{path.name} is tokenised with the tokenizer of {tokenizer.repository}."
    return replace(read_text(path, tokenizer.encode), notes=(note,))


def _require_two_sequences(sequences: _Sequences) -> None:
    tokens, path = sequences.tokens, sequences.path
    if len(sequences) < 2 or not tokens.ids.size:
        raise InputError(
            f"{path} holds {tokens.ids.size:,} tokens, which are too few for two sequences of "
            f"{sequences.length:,}. Use more of them, or give a shorter length as --input-shape."
        )


def _shuffled_batches(count: int, size: int, seed: int) -> Tensor:
    """(batches, size) of distinct numbers under `count`, without listing them all."""
    size = min(size, count)
    drawn = np.random.default_rng(seed).choice(count, size * min(count // size, _MOST_BATCHES), replace=False)
    return torch.from_numpy(drawn).view(-1, size)
