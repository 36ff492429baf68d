"""timm's ResNet weights in the built-in networks, beside timm itself, on a folder of ImageNet photos.

Set SKIPSCOPE_DATA to a folder that holds imagenet-sample/images/<WordNet id>/. The weights are downloaded.
"""

import os
from pathlib import Path

import timm
import torch
from torchvision.datasets import ImageFolder

import skipscope
from benchmarks.output import print_table


def timm_top1(name: str, folder: Path) -> float:
    model = timm.create_model(name, pretrained=True).eval()
    images = ImageFolder(folder, timm.data.create_transform(**timm.data.resolve_model_data_config(model)))
    ids = timm.data.ImageNetInfo().label_names()
    places = torch.tensor([ids.index(name) for name in images.classes])
    with torch.no_grad():
        hits = [model(x).argmax(1) == places[y] for x, y in torch.utils.data.DataLoader(images, 8)]
    return torch.cat(hits).float().mean().item()


def main() -> None:
    folder = Path(os.environ["SKIPSCOPE_DATA"]) / "imagenet-sample" / "images"
    rows = []
    for name in ("resnet18", "resnet50"):
        ours = skipscope.evaluate(name, folder, weights=f"hf:timm/{name}.a1_in1k", batch_size=8).top1
        rows.append([name, f"{ours:.1%}", f"{timm_top1(f'{name}.a1_in1k', folder):.1%}"])
    print_table(["Network", "Top-1", "timm's top-1"], rows)


if __name__ == "__main__":
    main()
