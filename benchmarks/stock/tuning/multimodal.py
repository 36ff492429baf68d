"""Models of images with text, and generative models other than denoisers."""

import torch
from torch import nn

from benchmarks.stock.factories import DECODER, PATCHES, TEXT, TOWER, diffusers, plain, transformers
from benchmarks.stock.inputs.common import named, noise
from benchmarks.stock.inputs.images import gray, photos, pixels
from benchmarks.stock.inputs.text import image_prompts, text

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
}
