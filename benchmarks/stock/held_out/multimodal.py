"""Models of images with text."""

import torch

from benchmarks.stock.factories import DECODER, PATCHES, TEXT, TOWER, transformers
from benchmarks.stock.inputs.common import BATCH, named
from benchmarks.stock.inputs.diffusion import latents
from benchmarks.stock.inputs.images import photos, pixels
from benchmarks.stock.inputs.text import VOCABULARY, image_prompts, text


def prompts_with_image_positions(image_length=8):
    """Text that starts with an image's placeholders, and a mask that marks them."""
    prompts = image_prompts(3, image_length)()
    return prompts | {"image_embeds_position_mask": (prompts["input_ids"] == 3).long()}


CASES = {
    "idefics3": (
        transformers(
            "Idefics3ForConditionalGeneration",
            text_config=DECODER | {"model_type": "llama", "pad_token_id": 0},
            vision_config=TOWER | PATCHES,
            image_token_id=3,
        ),
        named(image_prompts(3, 4), pixel_values=lambda: pixels(low=-1.0)()[:, None]),
    ),
    "kosmos2": (
        transformers(
            "Kosmos2ForConditionalGeneration",
            text_config={
                "vocab_size": VOCABULARY,
                "embed_dim": 128,
                "ffn_dim": 512,
                "layers": 4,
                "attention_heads": 4,
            },
            vision_config=TOWER | PATCHES,
            latent_query_num=8,
        ),
        named(prompts_with_image_positions, pixel_values=photos()),
    ),
    "visual_bert": (
        transformers("VisualBertForVisualReasoning", TEXT, visual_embedding_dim=64),
        named(
            text("class", padding="right", length=16),
            visual_embeds=latents(4, 64, as_tokens=True),
            visual_attention_mask=lambda: torch.ones(BATCH, 16, dtype=torch.long),
        ),
    ),
}
