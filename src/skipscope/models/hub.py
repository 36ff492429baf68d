"""What the configs beside a set of weights say of their preprocessing and classes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from skipscope.data.preprocessing import IMAGENET, Preprocessing
from skipscope.data.processors import flips_channels, process, storable_config
from skipscope.data.sets import MAX_CLASSES
from skipscope.errors import MissingPackageError, ModelError, import_library, wrap_user_errors
from skipscope.models.repository import CONFIG, WEIGHT_FILES, Repository, WeightsSource, locate, read_json

PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json")
PILLOW_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
IMAGE_TASKS = ("ForImageClassification", "ForSemanticSegmentation", "ForDepthEstimation", "VisionModel")
MIN_UNCROPPED_SIDE = 384  # from this size on, ConvNeXt's processor ignores its crop_pct
TRIED_SIZES = ((60, 90), (600, 200))  # a processor may pad or resize only some images
TOLERANCE = 1e-3
"""Between a processor's pixels and those from its stored config: a quarter of one 8-bit level."""


@dataclass(frozen=True, slots=True)
class WeightsMetadata:
    """How a set of weights was trained to be used."""

    preprocessing: Preprocessing | None = None
    classes: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()


def read_weights_metadata(source: WeightsSource) -> WeightsMetadata:
    """A file on its own has no metadata."""
    repository = locate(source)
    if isinstance(repository, Path):
        if repository.name not in WEIGHT_FILES:
            return WeightsMetadata()
        repository = Repository(str(repository.parent))
    if (path := repository.find(CONFIG)) is None:
        note = f"No {CONFIG} of {repository} was found, so its own classes and preprocessing are not known."
        return WeightsMetadata(notes=() if repository.is_local else (note,))
    config = read_json(path)
    try:
        metadata = WeightsMetadata()
        if "pretrained_cfg" in config or {"architecture", "input_size"} <= config.keys():
            metadata = WeightsMetadata(timm_preprocessing(config.get("pretrained_cfg", config)))
        elif _takes_images(config):
            metadata = _processor_metadata(repository, config)
        return replace(metadata, classes=_class_names(config))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelError(f"Cannot use the config of {repository} ({error!r}). Fetch it again.") from error


def _class_names(config: Mapping[str, Any]) -> tuple[str, ...] | None:
    """From a list, or from a mapping of indices, in which timm allows gaps. A gap keeps its number."""
    timm = {**config.get("pretrained_cfg", {}), **config} if "architecture" in config else {}
    names = config.get("label_names") or config.get("id2label") or timm.get("label_names", timm.get("labels"))
    pairs = names.items() if isinstance(names, Mapping) else enumerate(names or ())
    given = {int(index): str(name) for index, name in pairs}
    count = timm.get("num_classes", len(given))
    if not given or given.get(0) == "LABEL_0":  # transformers' placeholder
        return None
    if len(given) == count:
        return tuple(given[index] for index in sorted(given))
    if isinstance(names, Mapping) and max(given) < count <= MAX_CLASSES:
        return tuple(given.get(index, str(index)) for index in range(count))
    return None  # they are those of an earlier head


def timm_preprocessing(config: Mapping[str, Any]) -> Preprocessing:
    """timm's centre crop of a square is torchvision's, which needs no timm."""
    shape, mode = tuple(config["input_size"]), config.get("crop_mode") or "center"
    return Preprocessing(
        shape=shape,
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
        crop=config.get("crop_pct") or IMAGENET.crop,
        interpolation=config.get("interpolation", "bicubic"),
        processor=None if mode == "center" and shape[1] == shape[2] else {"crop_mode": mode},
    )


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """The library, with its logs and progress bars off."""
    transformers = import_library("transformers")
    logging = transformers.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _takes_images(config: Mapping[str, Any]) -> bool:
    """Configs such as CLIP's give the image's size only in a part, which models of text may have too."""
    architectures = config.get("architectures") or ()
    return bool({"num_channels", "image_size"} & config.keys()) or any(
        str(name).endswith(IMAGE_TASKS) for name in architectures
    )


def _processor_metadata(repository: Repository, model: Mapping[str, Any]) -> WeightsMetadata:
    """transformers' own image processor. A classifier's scores would be wrong with any other.

    The results of other models are never scored, so a centre crop of a photo serves to diagnose them.
    """
    if (path := repository.find(*PROCESSOR_CONFIGS)) is None:
        return WeightsMetadata(
            notes=(f"No image processor of {repository} was found, so its preprocessing is not known.",)
        )
    config = read_json(path)
    config = config.get("image_processor", config)
    architectures = model.get("architectures")
    classifies = not architectures or any("ForImageClassification" in str(name) for name in architectures)
    try:
        with quiet_transformers() as transformers:
            with wrap_user_errors("Cannot load the image processor"):  # its code may be in the repository
                processor = transformers.AutoImageProcessor.from_pretrained(
                    repository.location, trust_remote_code=False, **repository.options
                )
            if preprocessing := _measure(processor, model.get("num_channels", 3)):
                return WeightsMetadata(preprocessing)
        reason = "it splits images, gives them different sizes, or pads them after standardising"
    except MissingPackageError:
        if classifies and not _only_crops(config):
            raise
        reason, classifies = "transformers is not installed", False
    except ModelError as error:
        reason = str(error.__cause__ or error).partition(". ")[0].strip()
    if classifies:
        raise ModelError(
            f"The image processor of {repository} cannot be used ({reason}), and other preprocessing would "
            f"change the model's predictions. In a local copy, make {path.name} name a processor of "
            "transformers that resizes all images to one size. Or load the model with transformers, and pass "
            "it with tensors from its own processor."
        )
    note = f"Images are centre-cropped, since the image processor of {repository} cannot be used ({reason})."
    return WeightsMetadata(_centre_crop(config), notes=(note,))


def _only_crops(config: Mapping[str, Any]) -> bool:
    """Whether a processor's config says that it resizes the short side and crops the centre."""
    size = config.get("size")
    keeps_aspect = not isinstance(size, Mapping) or size.keys() == {"shortest_edge"}
    small = config.get("crop_pct") and _centre_crop(config).shape[1] < MIN_UNCROPPED_SIDE
    return bool(keeps_aspect and (small or config.get("do_center_crop")) and not config.get("do_pad"))


def _measure(processor: Any, channels: int) -> Preprocessing | None:
    """Find the size, mean and std from what the processor returns. None if they do not reproduce it."""
    mode = "L" if channels == 1 else "RGB"

    def run(image: Image.Image) -> np.ndarray:
        with wrap_user_errors("The image processor failed"):
            return np.asarray(processor(image, return_tensors="pt")["pixel_values"][0], np.float64)

    black, white = (run(Image.new(mode, (64, 64), colour)) for colour in ("black", "white"))
    if black.ndim != 3:  # several crops of each image
        return None
    std = 1 / (white - black).max(axis=(1, 2))
    mean = -black.min(axis=(1, 2)) * std
    config = storable_config(processor)
    preprocessing = replace(
        _centre_crop(config),
        shape=black.shape,
        mean=tuple((mean.round(6) + 0).tolist()),
        std=tuple(std.round(6).tolist()),
        processor=config,
    )

    def reproduces(size: tuple[int, int]) -> bool:
        noise = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
        image = Image.fromarray(noise).convert(mode)
        theirs = run(image).transpose(1, 2, 0)
        ours = np.atleast_3d(np.array(process(image, preprocessing))) / 255
        ours = ours[..., ::-1] if flips_channels(preprocessing) else ours
        same_size = theirs.shape == ours.shape == (*black.shape[1:], len(black))
        return same_size and np.allclose(ours, theirs * std + mean, atol=TOLERANCE)

    return preprocessing if all(map(reproduces, TRIED_SIZES)) else None


def _centre_crop(config: Mapping[str, Any]) -> Preprocessing:
    """The centre crop that is nearest to a processor's config, for when transformers cannot be used."""

    def sides(size: Any) -> tuple[int, int]:
        if isinstance(size, Mapping):
            if "height" in size:
                return size["height"], size["width"]
            return sides(size.get("shortest_edge") or size.get("longest_edge") or size["max_height"])
        return (size, size) if isinstance(size, int) else (size[0], size[1])

    size = sides(config.get("size", 224))
    crop = (config.get("crop_pct") or 1.0) if size[0] < MIN_UNCROPPED_SIDE else 1.0
    if config.get("do_center_crop") and "crop_size" in config:
        resized, size = size, sides(config["crop_size"])
        crop = min(1.0, size[0] / resized[0])
    normalise = config.get("do_normalize", True)
    mean = tuple(config.get("image_mean", IMAGENET.mean)) if normalise else (0.0,)
    std = tuple(config.get("image_std", IMAGENET.std)) if normalise else (1.0,)
    return Preprocessing(
        shape=(len(mean) if normalise else 3, *size),
        mean=mean,
        std=std,
        crop=crop,
        interpolation=PILLOW_FILTERS[config.get("resample", 2)],
    )
