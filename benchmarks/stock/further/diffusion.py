"""Denoisers of latents and video."""

from benchmarks.stock.factories import diffusers
from benchmarks.stock.inputs.common import named, padding_mask
from benchmarks.stock.inputs.diffusion import captions, latents, noisy, timesteps

HEADS = {"num_attention_heads": 4, "attention_head_dim": 32}
PROMPTED = named(encoder_hidden_states=captions(), timestep=timesteps())

CASES = {
    "kandinsky3": (
        diffusers(
            "Kandinsky3UNet",
            time_embedding_dim=64,
            groups=4,
            attention_head_dim=16,
            layers_per_block=2,
            block_out_channels=(32, 32, 64, 64),
            cross_attention_dim=64,
            encoder_hid_dim=64,
        ),
        named(PROMPTED, sample=noisy(latents()), encoder_attention_mask=padding_mask(12)),
    ),
    "auraflow": (
        diffusers(
            "AuraFlowTransformer2DModel",
            **HEADS,
            sample_size=16,
            num_mmdit_layers=2,
            num_single_dit_layers=4,
            joint_attention_dim=64,
            caption_projection_dim=128,
            pos_embed_max_size=64,
        ),
        named(PROMPTED, hidden_states=noisy(latents()), timestep=timesteps(1.0)),
    ),
    "ltx_video": (
        diffusers(
            "LTXVideoTransformer3DModel",
            **HEADS,
            in_channels=16,
            out_channels=16,
            num_layers=6,
            cross_attention_dim=128,
            caption_channels=64,
        ),
        # The four quarters of a photo's rows stand in for four frames.
        named(
            PROMPTED,
            hidden_states=noisy(latents(8, 16, as_tokens=True)),
            encoder_attention_mask=padding_mask(12),
            num_frames=4,
            height=2,
            width=8,
        ),
    ),
}
