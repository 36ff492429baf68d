"""Models of images with text."""

import torch

from benchmarks.stock.factories import DECODER, PATCHES, TOWER, transformers
from benchmarks.stock.inputs.common import IGNORED, named
from benchmarks.stock.inputs.images import photos, pixels
from benchmarks.stock.inputs.text import VOCABULARY, image_prompts, text

WORDS = TOWER | {"vocab_size": VOCABULARY}


def prefixed_answers(prefix=20):
    """An image's 16 tokens and a short prompt, which all see each other, and then the answer to predict."""
    ids = image_prompts(3, 16)()["input_ids"]
    answer = (torch.arange(ids.shape[1]) >= prefix).expand_as(ids)
    return {"input_ids": ids, "token_type_ids": answer.long(), "labels": ids.masked_fill(~answer, IGNORED)}


CASES = {
    "paligemma": (
        transformers(
            "PaliGemmaForConditionalGeneration",
            text_config=DECODER | {"model_type": "gemma", "num_key_value_heads": 1, "head_dim": 32},
            vision_config=TOWER | PATCHES | {"model_type": "siglip_vision_model", "vision_use_head": False},
            vocab_size=VOCABULARY,
            projection_dim=128,
            hidden_size=128,
            image_token_index=3,
        ),
        named(prefixed_answers, pixel_values=pixels(low=-1.0)),
    ),
    "flava": (
        transformers(
            "FlavaModel",
            text_config=WORDS,
            image_config=TOWER | PATCHES,
            multimodal_config=TOWER | {"num_hidden_layers": 2},
            hidden_size=128,
            projection_dim=128,
        ),
        named(text(length=16), pixel_values=photos()),
    ),
    "bridgetower": (
        transformers(
            "BridgeTowerForMaskedLM",
            text_config=WORDS,
            vision_config=PATCHES | {"hidden_size": 128, "num_hidden_layers": 4},
            hidden_size=128,
            num_attention_heads=4,
            num_hidden_layers=2,
        ),
        named(text("masked", padding="right", pad=1, length=16), pixel_values=photos()),
    ),
}
