"""Tokens of real text, and labels for the tasks of language models."""

from functools import cache

import torch

from benchmarks.stock.inputs.common import BATCH, IGNORED, classes, maker, padding_mask, seeded

VOCABULARY = 1000
MASK_TOKEN = 3
FIRST_WORD = 4  # lower ids are special tokens


@cache
def _text(count, length):
    from benchmarks import architectures

    return architectures.text(count, length)


@maker
def tokens(length=32, count=BATCH, start=0, vocabulary=VOCABULARY):
    """Real text. Several words share each id of the small vocabulary."""
    return FIRST_WORD + _text(count, start + length)[:, start:] % (vocabulary - FIRST_WORD)


@maker
def text(labels=None, *, padding=None, pad=0, length=32, end=None):
    """Keywords for a text model of transformers.

    Args:
        labels: The task, if the model is to return its loss: "causal", "masked", "seq2seq" or "class".
        padding: "left" or "right", for a padded batch with an attention mask.
        pad: The id that fills the padding.
        length: Tokens in a sequence, with padding.
        end: An id to put last in each sequence.
    """
    ids = tokens(length)()
    real = padding_mask(length, padding)().bool() if padding else torch.ones_like(ids, dtype=torch.bool)
    if end is not None:
        ids[torch.arange(BATCH), (real * torch.arange(length)).argmax(1)] = end
    batch = {"input_ids": ids.masked_fill(~real, pad)}
    if padding:
        batch["attention_mask"] = real.long()
    if labels == "causal":
        batch["labels"] = ids.masked_fill(~real, IGNORED)
    elif labels == "masked":
        hidden = real & (torch.rand(ids.shape, generator=seeded()) < 0.15)
        batch["input_ids"][hidden] = MASK_TOKEN
        batch["labels"] = ids.masked_fill(~hidden, IGNORED)
    elif labels == "seq2seq":
        batch["labels"] = targets(padded=bool(padding))()
    elif labels == "class":
        batch["labels"] = classes(2)()
    elif labels is not None:
        raise ValueError(f"There is no task {labels!r}.")
    return batch


@maker
def targets(length=16, *, padded=False, vocabulary=VOCABULARY):
    """The words that follow those of `tokens`, for a decoder or a CTC loss."""
    ids = tokens(length, start=32, vocabulary=vocabulary)()
    return ids.masked_fill(padding_mask(length)() == 0, IGNORED) if padded else ids


@maker
def image_prompts(image_token, image_length):
    """Text that starts with a placeholder for each of an image's tokens, with labels on the words."""
    ids = torch.cat([torch.full((BATCH, image_length), image_token), tokens(16)()], 1)
    return {"input_ids": ids, "labels": ids.masked_fill(ids == image_token, IGNORED)}
