"""How raw data becomes a model's input. Models state it, and data sets carry it out."""

from dataclasses import dataclass

from skipscope.table_schema import TableSchema


@dataclass(frozen=True, slots=True, kw_only=True)
class Preprocessing:
    """Resize, crop and standardise."""

    shape: tuple[int, ...]
    """The shape of one input, such as (channels, height, width) or (features,)."""
    mean: tuple[float, ...]
    """One number, or one for each entry of the first axis; none for token ids. Pixels run from 0 to 1."""
    std: tuple[float, ...]
    crop: float = 1.0
    """The share of a resized image's short side that the centre crop keeps."""
    interpolation: str = "bilinear"
    table: TableSchema | None = None
    """The columns, categories and fill values of the table that the model was trained on."""


IMAGENET = Preprocessing(
    shape=(3, 224, 224), mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225), crop=0.875
)
