"""Models of images with text."""

import torch

from benchmarks.stock.factories import PATCHES, TOWER, transformers
from benchmarks.stock.inputs.common import BATCH, classes, named
from benchmarks.stock.inputs.diffusion import grid_positions, latents
from benchmarks.stock.inputs.images import photos
from benchmarks.stock.inputs.text import VOCABULARY, targets, text

WORDS = TOWER | {"vocab_size": VOCABULARY}


def numbered_patches():
    """Pix2Struct's 16 patches of each photo: a row and a column, counted from 1, and then the pixels."""
    patches = photos()().unfold(2, 16, 16).unfold(3, 16, 16).permute(0, 2, 3, 4, 5, 1).reshape(BATCH, 16, -1)
    return torch.cat([1 + grid_positions(4)()[:, 1:].expand(BATCH, -1, -1), patches], -1)


def patch_boxes():
    """The corners of 16 patches, from 0 to 1, in place of a detector's regions."""
    corners = grid_positions(4)()[:, 1:].flip(1)
    return (torch.cat([corners, corners + 1], 1) / 4).repeat(BATCH, 1, 1)


CASES = {
    "blip": (
        transformers(
            "BlipForConditionalGeneration",
            text_config=WORDS | {"bos_token_id": 1, "sep_token_id": 2},
            vision_config=TOWER | PATCHES,
        ),
        named(text("causal", padding="right", length=16), pixel_values=photos()),
    ),
    "lxmert": (
        transformers(
            "LxmertForQuestionAnswering",
            vocab_size=VOCABULARY,
            hidden_size=128,
            intermediate_size=384,
            num_attention_heads=4,
            l_layers=3,
            r_layers=2,
            x_layers=3,
            visual_feat_dim=64,
            num_qa_labels=10,
        ),
        named(
            text(length=16),
            visual_feats=latents(4, 64, as_tokens=True),
            visual_pos=patch_boxes,
            labels=classes(),
        ),
    ),
    "pix2struct": (
        transformers(
            "Pix2StructForConditionalGeneration",
            text_config={
                "vocab_size": VOCABULARY,
                "hidden_size": 128,
                "d_kv": 32,
                "d_ff": 256,
                "num_layers": 4,
                "num_heads": 4,
            },
            vision_config={
                "hidden_size": 128,
                "d_kv": 32,
                "d_ff": 256,
                "num_hidden_layers": 4,
                "num_attention_heads": 4,
                "seq_len": 16,
            },
        ),
        named(flattened_patches=numbered_patches, labels=targets()),
    ),
}
