"""Models of images with text, and generative models other than denoisers."""

from benchmarks.stock.factories import PATCHES, SPECIAL_TOKENS, TEXT, TOWER, diffusers, monai, transformers
from benchmarks.stock.inputs.common import named
from benchmarks.stock.inputs.images import photos, pixels
from benchmarks.stock.inputs.text import text

VISION = TOWER | PATCHES
BLOCKS = ("ResBlock", "ResBlock", "EfficientViTBlock")

CASES = {
    "siglip": (
        transformers("SiglipModel", text_config=TEXT | SPECIAL_TOKENS, vision_config=VISION),
        named(text(length=16), pixel_values=pixels(low=-1.0), return_loss=True),
    ),
    "git": (
        transformers("GitForCausalLM", TEXT, vision_config=VISION),
        named(text("causal", padding="right", length=16), pixel_values=photos()),
    ),
    "deep_compression_autoencoder": (
        diffusers(
            "AutoencoderDC",
            latent_channels=8,
            attention_head_dim=16,
            encoder_block_types=BLOCKS,
            decoder_block_types=BLOCKS,
            encoder_block_out_channels=(16, 32, 64),
            decoder_block_out_channels=(16, 32, 64),
            encoder_layers_per_block=(1, 1, 2),
            decoder_layers_per_block=(1, 1, 2),
            encoder_qkv_multiscales=((), (), (5,)),
            decoder_qkv_multiscales=((), (), (5,)),
        ),
        pixels(16, low=-1.0),
    ),
    "patchgan_discriminator": (
        monai("PatchDiscriminator", spatial_dims=2, channels=32, in_channels=3),
        pixels(low=-1.0),
    ),
}
