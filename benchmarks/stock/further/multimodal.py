"""Models of images with text."""

import torch

from benchmarks.stock.factories import DECODER, ENCODER, SPECIAL_TOKENS, TEXT, transformers
from benchmarks.stock.inputs.common import BATCH, classes, named, padding_mask
from benchmarks.stock.inputs.diffusion import grid_positions
from benchmarks.stock.inputs.images import photos, pixels
from benchmarks.stock.inputs.text import image_prompts, text


def merged_patches():
    """Qwen2-VL's rows of patches: each photo is two equal frames, in groups of 2 × 2 patches."""
    grid = photos()().view(BATCH, 3, 1, 4, 2, 8, 4, 2, 8).expand(-1, -1, 2, *[-1] * 6)
    prompts = image_prompts(3, 16)()
    return prompts | {
        "pixel_values": grid.permute(0, 3, 6, 4, 7, 1, 2, 5, 8).reshape(BATCH * 64, -1),
        "image_grid_thw": torch.tensor([[1, 8, 8]] * BATCH),
        "mm_token_type_ids": (prompts["input_ids"] == 3).long(),
    }


def word_boxes():
    """The corners of 16 words in four lines, on a page that is 1000 units wide and high."""
    corners = 50 + 230 * grid_positions(4)()[:, 1:].flip(1).long()
    return torch.cat([corners, corners + torch.tensor([180, 40])], 1).repeat(BATCH, 1, 1)


CASES = {
    "qwen2_vl": (
        transformers(
            "Qwen2VLForConditionalGeneration",
            text_config=DECODER
            | SPECIAL_TOKENS
            | {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 6, 6]}},
            vision_config={"depth": 4, "embed_dim": 64, "hidden_size": 128, "num_heads": 4, "patch_size": 8},
            image_token_id=3,
        ),
        merged_patches,
    ),
    "groupvit": (
        transformers(
            "GroupViTModel",
            text_config=TEXT | {"bos_token_id": 2, "eos_token_id": 3},
            vision_config=ENCODER
            | {
                "image_size": 64,
                "patch_size": 8,
                "depths": (3, 2, 1),
                "num_group_tokens": (16, 4, 0),
                "num_output_groups": (16, 4, 4),
            },
            projection_dim=64,
            projection_intermediate_dim=256,
        ),
        named(text(end=3, length=16), pixel_values=photos(), return_loss=True),
    ),
    "layoutlmv3": (
        transformers(
            "LayoutLMv3ForSequenceClassification",
            TEXT,
            input_size=64,
            coordinate_size=24,
            shape_size=16,
            num_labels=10,
        ),
        named(
            text(padding="right", pad=1, length=16),
            bbox=lambda: word_boxes() * padding_mask(16)()[..., None],
            pixel_values=pixels(low=-1.0),
            labels=classes(),
        ),
    ),
}
