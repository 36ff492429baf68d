"""How raw data becomes a model's input. Models specify it, and `skipscope.data` applies it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import model_validator

from skipscope.data.table_schema import TableSchema

PixelRange = tuple[float, float] | Literal["per_image"] | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Preprocessing:
    """Resize, crop and standardise."""

    shape: tuple[int, ...]
    """The shape of one input, such as (channels, height, width) or (features,)."""
    mean: tuple[float, ...]
    """One number, or one for each entry of the first axis; none for token ids. Pixels run from 0 to 1."""
    std: tuple[float, ...]
    crop: float = 1.0
    """The fraction of a resized image's short side that the centre crop keeps."""
    interpolation: str = "bilinear"
    table: TableSchema | None = None
    """The columns, categories and fill values of the table that the model was trained on."""
    processor: dict[str, Any] | None = field(default=None, repr=False, hash=False)
    """If timm or transformers resizes the images: timm's crop mode, or an image processor's config."""
    pixel_range: PixelRange = None
    """The values of a 16-bit or float image that become black and white. With None, the data's are used."""
    colour_bits: Literal[8, 16] = 16
    """With 8, the range does not apply to 16-bit colour images, and their upper 8 bits are read."""

    @model_validator(mode="before")
    @classmethod
    def _upgrade(cls, stored: Any) -> Any:
        """A run that was stored without one of these keys read its images in that way."""
        return {"pixel_range": "per_image", "colour_bits": 8} | stored if isinstance(stored, dict) else stored

    @model_validator(mode="after")
    def _check_range(self) -> "Preprocessing":
        if isinstance(self.pixel_range, tuple) and not self.pixel_range[0] < self.pixel_range[1]:
            raise ValueError("the pixel range is empty")
        return self


def unstandardised(shape: tuple[int, ...], **fields: Any) -> Preprocessing:
    """Leaves numbers as they are, and pixels from 0 to 1."""
    return Preprocessing(shape=shape, mean=(0.0,), std=(1.0,), **fields)


IMAGENET = Preprocessing(
    shape=(3, 224, 224), mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225), crop=0.875
)
