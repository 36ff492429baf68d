"""A robot's policy and a value function."""

import torch

from benchmarks.stock.factories import DECODER, PATCHES, TOWER, diffusers, transformers
from benchmarks.stock.inputs.common import BATCH, padding_mask, positional
from benchmarks.stock.inputs.diffusion import noisy, timesteps
from benchmarks.stock.inputs.images import pixels
from benchmarks.stock.inputs.series import series
from benchmarks.stock.inputs.text import image_prompts

GEMMA = DECODER | {"model_type": "gemma", "num_hidden_layers": 4, "num_key_value_heads": 1, "head_dim": 32}


def demonstrations(steps=16, joints=8):
    """One camera's view, a padded instruction, the robot's state and the actions that follow."""
    motion = series(1 + steps, joints, count=BATCH)()
    real = torch.cat([torch.ones(BATCH, 16, dtype=torch.long), padding_mask(16)()], 1)
    return {
        "state": motion[:, 0],
        "actions": motion[:, 1:],
        "input_ids": image_prompts(3, 16)()["input_ids"] * real,
        "attention_mask": real,
        "pixel_values": pixels(low=-1.0)()[:, None],
        "pixel_attention_mask": torch.ones(BATCH, 1, dtype=torch.bool),
    }


CASES = {
    "pi0": (
        transformers(
            "PI0ForConditionalGeneration",
            vlm_config={
                "model_type": "paligemma",
                "text_config": GEMMA,
                "vision_config": TOWER
                | PATCHES
                | {"model_type": "siglip_vision_model", "vision_use_head": False},
                "projection_dim": 128,
                "hidden_size": 128,
                "image_token_index": 3,
            },
            dit_config=GEMMA | {"hidden_size": 64, "intermediate_size": 256},
            chunk_size=16,
            max_state_dim=8,
            max_action_dim=8,
        ),
        demonstrations,
    ),
    "diffuser_value_function": (
        diffusers(
            "UNet1DModel",
            in_channels=14,
            out_channels=14,
            block_out_channels=(32, 64, 128, 256),
            down_block_types=("DownResnetBlock1D",) * 4,
            up_block_types=(),
            mid_block_type="ValueFunctionMidBlock1D",
            out_block_type="ValueFunction",
            downsample_each_block=True,
            time_embedding_type="positional",
            use_timestep_embedding=True,
            flip_sin_to_cos=False,
            freq_shift=1.0,
            act_fn="mish",
        ),
        positional(noisy(series(32, 14, count=BATCH, time_axis=2)), timesteps()),
    ),
}
