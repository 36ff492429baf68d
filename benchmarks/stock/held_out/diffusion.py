"""Denoisers of latents and video."""

import torch

from benchmarks.stock.factories import diffusers
from benchmarks.stock.inputs.common import BATCH, named, padding_mask
from benchmarks.stock.inputs.diffusion import captions, latents, noisy, timesteps
from benchmarks.stock.inputs.images import clips

HEADS = {"num_attention_heads": 4, "attention_head_dim": 32}
PROMPTED = named(encoder_hidden_states=captions(), timestep=timesteps())


def uncropped(size=64):
    """The sizes of images that were neither scaled nor cropped."""
    sizes = torch.full((BATCH, 2), float(size))
    return {"original_size": sizes, "target_size": sizes.clone(), "crop_coords": torch.zeros(BATCH, 2)}


CASES = {
    "cogview4": (
        diffusers(
            "CogView4Transformer2DModel",
            **HEADS,
            in_channels=4,
            out_channels=4,
            num_layers=6,
            text_embed_dim=64,
            time_embed_dim=64,
            condition_dim=32,
            sample_size=8,
        ),
        named(PROMPTED, uncropped, hidden_states=noisy(latents(8))),
    ),
    "latte": (
        diffusers(
            "LatteTransformer3DModel",
            num_attention_heads=4,
            attention_head_dim=16,
            in_channels=3,
            out_channels=3,
            num_layers=3,
            sample_size=8,
            patch_size=2,
            video_length=4,
            caption_channels=64,
            cross_attention_dim=64,
            attention_bias=True,
            activation_fn="gelu-approximate",
            norm_type="ada_norm_single",
            norm_elementwise_affine=False,
            norm_eps=1e-6,
        ),
        named(PROMPTED, hidden_states=noisy(clips(8))),
    ),
    "mochi": (
        diffusers(
            "MochiTransformer3DModel",
            **HEADS,
            in_channels=3,
            num_layers=4,
            pooled_projection_dim=64,
            text_embed_dim=64,
            time_embed_dim=64,
        ),
        named(PROMPTED, hidden_states=noisy(clips(8, 2)), encoder_attention_mask=padding_mask(12)),
    ),
}
