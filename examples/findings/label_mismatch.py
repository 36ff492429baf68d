"""An image and its mask are flipped by separate random draws."""

import torch
import torch.nn.functional as F
from torch import nn

import skipscope


def random_flip(batch):
    return torch.where(torch.rand(len(batch), 1, 1, 1) < 0.5, batch.flip(-1), batch)


torch.manual_seed(0)
masks = (F.interpolate(torch.randn(32, 1, 4, 4), 16, mode="bilinear") > 0).float()
images = masks + 0.2 * torch.randn_like(masks)
images, masks = random_flip(images), random_flip(masks)
# Fixed: images, masks = random_flip(torch.cat([images, masks], 1)).chunk(2, 1)
model = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 1, 3, padding=1))
print(skipscope.diagnose(model, images, labels=masks, loss=nn.BCEWithLogitsLoss()))  # The fault shows here.
