"""Denoisers of latents, video and embeddings."""

from benchmarks.stock.factories import diffusers
from benchmarks.stock.inputs.common import named, noise
from benchmarks.stock.inputs.diffusion import captions, latents, noisy, timesteps
from benchmarks.stock.inputs.images import clips

HEADS = {"num_attention_heads": 4, "attention_head_dim": 32}
IMAGE = named(hidden_states=noisy(latents()), encoder_hidden_states=captions(), timestep=timesteps())

CASES = {
    "sd3": (
        diffusers(
            "SD3Transformer2DModel",
            **HEADS,
            sample_size=16,
            in_channels=4,
            out_channels=4,
            num_layers=4,
            joint_attention_dim=64,
            caption_projection_dim=128,
            pooled_projection_dim=64,
        ),
        named(IMAGE, pooled_projections=captions(pooled=True)),
    ),
    "sana": (
        diffusers(
            "SanaTransformer2DModel",
            **HEADS,
            sample_size=16,
            patch_size=2,
            in_channels=4,
            out_channels=4,
            num_layers=6,
            num_cross_attention_heads=4,
            cross_attention_head_dim=32,
            cross_attention_dim=128,
            caption_channels=64,
        ),
        IMAGE,
    ),
    "wan": (
        diffusers(
            "WanTransformer3DModel",
            **HEADS,
            in_channels=3,
            out_channels=3,
            text_dim=64,
            ffn_dim=256,
            num_layers=6,
        ),
        named(IMAGE, hidden_states=noisy(clips(8))),
    ),
    "unclip_prior": (
        diffusers("PriorTransformer", **HEADS, num_layers=6, embedding_dim=64, num_embeddings=12),
        named(
            hidden_states=noise(8, 64),
            timestep=timesteps(),
            proj_embedding=captions(pooled=True),
            encoder_hidden_states=captions(),
        ),
    ),
}
