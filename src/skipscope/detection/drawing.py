"""Detections, drawn on their image."""

import colorsys
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont

from skipscope.data.coco.masks import decode
from skipscope.detection.metrics import CocoResult
from skipscope.report.format import printable, shortened

FONT = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
GOLDEN = (5**0.5 - 1) / 2
MASK_OPACITY = 110

Rectangle = tuple[float, float, float, float]


def draw_detections(picture: Image.Image, results: Sequence[CocoResult]) -> Image.Image:
    """Masks, then boxes, then labels, so that no label is hidden. Each object has a colour of its own."""
    canvas = picture.copy()
    pen = ImageDraw.Draw(canvas)
    font = ImageFont.truetype(FONT, max(10, max(canvas.size) // 56))
    objects = [(result, _colour(number)) for number, result in enumerate(results)]
    for result, colour in objects:
        if "segmentation" in result:
            canvas.paste(colour, mask=Image.fromarray(decode(result["segmentation"]) * MASK_OPACITY))
    for result, colour in objects:
        x, y, width, height = result["bbox"]
        pen.rectangle((x, y, x + width, y + height), outline=colour, width=max(1, max(canvas.size) // 320))
    boxes = [result["bbox"] for result in results]
    small = [
        (x, y, x + across, y + down) for x, y, across, down in boxes if across * down < (3 * font.size) ** 2
    ]
    taken: list[Rectangle] = small  # a label could hide all of such an object
    for result, colour in objects:
        text = f"{shortened(printable(' '.join(result['category_name'].split())), 30)} {result['score']:.0%}"
        tag = _place(result["bbox"], font.getlength(text) + 4, 1.25 * font.size, canvas.size, taken)
        taken.append(tag)
        pen.rectangle(tag, fill=colour)
        pen.text((tag[0] + 2, tag[1]), text, fill="black", font=font)
    return canvas


def _colour(number: int) -> tuple[int, ...]:
    """Light enough for black text, and far in hue from the last few."""
    return tuple(round(255 * part) for part in colorsys.hls_to_rgb((0.15 + number * GOLDEN) % 1, 0.68, 1))


def _place(
    box: Sequence[float], width: float, height: float, size: tuple[int, int], taken: list[Rectangle]
) -> Rectangle:
    """Above the box, or else at the spot beside it that covers the least of what is `taken`."""
    x, y, across, down = box
    spots = []
    for top in (y - height, y, y + down, y + down - height, y - 2 * height):
        for left in (x, x + across - width):
            corner = max(0, min(left, size[0] - width)), max(0, min(top, size[1] - height))
            spots.append((*corner, corner[0] + width, corner[1] + height))
    return min(spots, key=lambda spot: sum(_overlap(spot, other) for other in taken))


def _overlap(a: Rectangle, b: Rectangle) -> float:
    return max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
