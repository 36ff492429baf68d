"""Models of images with text, and generative models other than denoisers."""

import torch
from torch import nn

from benchmarks.stock.factories import (
    DECODER,
    ENCODER,
    PATCHES,
    SPECIAL_TOKENS,
    TEXT,
    TOWER,
    diffusers,
    monai,
    plain,
    transformers,
)
from benchmarks.stock.inputs.common import BATCH, classes, named, noise, padding_mask
from benchmarks.stock.inputs.diffusion import grid_positions, latents
from benchmarks.stock.inputs.images import gray, photos, pixels
from benchmarks.stock.inputs.text import VOCABULARY, image_prompts, text

VISION = TOWER | PATCHES
AUTOENCODER = {
    "block_out_channels": (16, 32),
    "norm_num_groups": 8,
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
}


class Vae(nn.Module):
    """The variational autoencoder of PyTorch's examples, with two latents."""

    def __init__(self, latents=2):
        super().__init__()
        self.encoder = nn.Sequential(nn.Flatten(), nn.Linear(784, 400), nn.ReLU())
        self.mean, self.log_variance = nn.Linear(400, latents), nn.Linear(400, latents)
        self.decoder = nn.Sequential(nn.Linear(latents, 400), nn.ReLU(), nn.Linear(400, 784), nn.Sigmoid())

    def forward(self, images):
        features = self.encoder(images)
        mean, log_variance = self.mean(features), self.log_variance(features)
        latent = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        return self.decoder(latent), mean, log_variance


def dcgan_generator(width=32):
    """The generator of PyTorch's DCGAN tutorial, with its initialisation."""
    layers = []
    for shape in [(100, 4 * width, 4), (4 * width, 2 * width, 4, 2, 1), (2 * width, width, 4, 2, 1)]:
        layers += [nn.ConvTranspose2d(*shape, bias=False), nn.BatchNorm2d(shape[1]), nn.ReLU(inplace=True)]
    model = nn.Sequential(*layers, nn.ConvTranspose2d(width, 3, 4, 2, 1, bias=False), nn.Tanh())
    for layer in model:
        if hasattr(layer, "weight"):
            nn.init.normal_(layer.weight, 1.0 if isinstance(layer, nn.BatchNorm2d) else 0.0, 0.02)
    return model


def patch_boxes():
    """The corners of 16 patches, from 0 to 1, in place of a detector's regions."""
    corners = grid_positions(4)()[:, 1:].flip(1)
    return (torch.cat([corners, corners + 1], 1) / 4).repeat(BATCH, 1, 1)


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
    "clip": (
        transformers(
            "CLIPModel",
            text_config=TEXT | {"bos_token_id": 2, "eos_token_id": 3},
            vision_config=VISION,
            projection_dim=64,
        ),
        named(text(padding="right", pad=3, end=3, length=16), pixel_values=photos(), return_loss=True),
    ),
    "llava": (
        transformers(
            "LlavaForConditionalGeneration",
            text_config=DECODER | {"model_type": "llama"},
            vision_config=VISION | {"model_type": "clip_vision_model"},
            image_token_index=3,
            image_seq_length=16,
        ),
        named(image_prompts(3, 16), pixel_values=photos()),
    ),
    "vilt": (
        transformers("ViltModel", TEXT | PATCHES),
        named(text(length=16), pixel_values=pixels(low=-1.0)),
    ),
    "autoencoder_kl": (
        diffusers("AutoencoderKL", **AUTOENCODER),
        named(sample=pixels(16, low=-1.0), sample_posterior=True),
    ),
    "vq_vae": (diffusers("VQModel", **AUTOENCODER), pixels(16, low=-1.0)),
    "vae_two_latents": (plain(Vae), gray(28, 32)),
    "dcgan_generator": (plain(dcgan_generator), noise(32, 100, 1, 1)),
    "siglip": (
        transformers("SiglipModel", text_config=TEXT | SPECIAL_TOKENS, vision_config=VISION),
        named(text(length=16), pixel_values=pixels(low=-1.0), return_loss=True),
    ),
    "git": (
        transformers("GitForCausalLM", TEXT, vision_config=VISION),
        named(text("causal", padding="right", length=16), pixel_values=photos()),
    ),
    "patchgan_discriminator": (
        monai("PatchDiscriminator", spatial_dims=2, channels=32, in_channels=3),
        pixels(low=-1.0),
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
