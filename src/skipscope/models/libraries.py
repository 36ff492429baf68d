"""Models of torchvision, timm and transformers, built and loaded by those libraries."""

import inspect
import json
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from skipscope.data.preprocessing import IMAGENET, Preprocessing
from skipscope.errors import ModelError, first_few, import_library
from skipscope.models.architecture import Architecture, Restored
from skipscope.models.hub import quiet_transformers, timm_preprocessing
from skipscope.models.registry import suggest
from skipscope.models.repository import CONFIG, Repository, read_json
from skipscope.models.weights import StateDict, assign, check_values, has_checksum_of, read_weights

TIMM_SIZES = {"num_classes": "num_classes", "in_channels": "in_chans"}
HUB_KERNEL = re.compile(r'implementation\w*": (\{[^}]*)?"[^"]*/')
"""A config may name a repository as its attention's implementation, which transformers would then run."""


def from_torchvision(name: str) -> Architecture:
    models, name = import_library("torchvision").models, name.lower()
    if name not in models.list_models():
        raise ModelError(
            f"torchvision has no model {name!r}.{suggest(name, models.list_models())} "
            "torchvision.models.list_models() lists its names."
        )
    builder = models.get_model_builder(name)
    # Detectors and segmenters would otherwise download a backbone.
    no_backbone = (
        {"weights_backbone": None} if "weights_backbone" in inspect.signature(builder).parameters else {}
    )

    def build(**options: Any) -> nn.Module:
        if "weights" in options:
            raise ModelError(
                "Weights are not an option of the model. Download them, and pass --weights FILE."
            )
        return builder(**no_backbone, **options)

    if name not in models.list_models(models):
        return Architecture(build=build)
    imagenet = partial(torchvision_preprocessing, name)
    return Architecture(
        build=build, shape=imagenet(None).shape, sizes={"num_classes": "num_classes"}, imagenet=imagenet
    )


def torchvision_preprocessing(name: str, file: Path | None) -> Preprocessing:
    """That of the published weights that this file holds or is named after, else of the earliest."""
    models = import_library("torchvision").models
    published = list(models.get_model_weights(name)) if name in models.list_models(models) else []
    if not published:
        return IMAGENET
    preset = next(
        (each for each in published if file and _is_copy(file, each.url)), published[0]
    ).transforms()
    side = preset.crop_size[0]
    return Preprocessing(
        shape=(3, side, side),
        mean=tuple(preset.mean),
        std=tuple(preset.std),
        crop=side / preset.resize_size[0],
        interpolation=preset.interpolation.value,
    )


def _is_copy(file: Path, url: str) -> bool:
    return file.stem == Path(url).stem or (file.is_file() and has_checksum_of(file, url))


def from_timm(name: str, hub_options: Mapping[str, Any]) -> Architecture:
    """A tag, as in resnet18.a1_in1k, names weights."""
    config = _timm_config(name)
    if "." not in name:
        return _timm_architecture(name, config)
    if not config.hf_hub_id:
        advice = f" Download {config.url}, and pass it as --weights." if config.url else ""
        note = f"timm has no weights for {name} on Hugging Face, so they are random.{advice}"
        return replace(_timm_architecture(name, config), untrained_note=note)
    repository = Repository(config.hf_hub_id, hub_options)
    # The installed timm describes only the latest revision.
    if "revision" in hub_options and (path := repository.find(CONFIG)) and "architecture" in read_json(path):
        return from_hub(repository.name, hub_options)
    return _timm_architecture(name, config, repository)


def _timm_config(name: str) -> Any:
    timm = import_library("timm")
    if not timm.is_model(name):
        raise ModelError(
            f"timm has no model {name!r}.{suggest(name, timm.list_models())} See timm.list_models()."
        )
    return timm.models.get_pretrained_cfg(name)


def _timm_architecture(name: str, config: Any, repository: Repository | None = None) -> Architecture:
    preprocessing = timm_preprocessing(config.to_dict()) if config else IMAGENET
    timm = import_library("timm")
    create = partial(timm.create_model, name)

    def restore(**options: Any) -> Restored:
        """timm adapts the tensors to the model. They are read here, so that nothing else is unpickled."""
        assert repository
        state = timm.models.clean_state_dict(read_weights(repository))
        overlay = {"state_dict": state, "source": "", "file": None}
        classes = options.pop("num_classes", None)  # with another head, timm would overlook missing tensors
        model = create(pretrained=True, pretrained_cfg_overlay=overlay, **options)
        model.pretrained_cfg.pop("state_dict", None)
        check_values(model, model.state_dict(), repository)
        if classes is None or classes == model.num_classes:
            return Restored(model)
        note = f"{repository} has no head for {classes:,} classes, so the head's weights are random."
        model.reset_classifier(classes)
        return Restored(model, (note,) if classes else (), keeps_classes=False)

    return Architecture(
        build=partial(create, pretrained=False),
        shape=preprocessing.shape,
        sizes=TIMM_SIZES,
        imagenet=lambda file: preprocessing,
        weights=repository,
        preprocessing=preprocessing if repository else None,
        restore=restore if repository else None,
    )


def from_hub(name: str, hub_options: Mapping[str, Any]) -> Architecture:
    repository = Repository(name, hub_options)
    path = repository.fetch(CONFIG)
    settings = read_json(path)
    if "architecture" not in settings:
        return _transformers_architecture(repository, settings)
    config = _timm_config(settings["architecture"].partition(".")[0])
    return _timm_architecture(f"local-dir:{path.parent}", config, repository)


def _transformers_architecture(repository: Repository, settings: dict[str, Any]) -> Architecture:
    transformers = import_library("transformers")
    if settings.get("model_type") not in transformers.CONFIG_MAPPING:
        raise ModelError(
            f"transformers does not know the architecture of {repository}, and code in a repository is never "
            "run. Upgrade transformers, or build the model in a factory of your own."
        )
    if HUB_KERNEL.search(json.dumps(settings)):
        raise ModelError(
            f"The config of {repository} names a kernel on the Hub, and code in a repository is never run. "
            f"Download it, remove that setting from its {CONFIG}, and pass the folder as hf:FOLDER."
        )
    model_class: Any = getattr(transformers, (settings.get("architectures") or ["AutoModel"])[0], None)
    if not (isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)):
        model_class = transformers.AutoModel
    hub_options = {"trust_remote_code": False, **repository.options}

    def configure(options: dict[str, Any]) -> Any:
        config, unused = transformers.AutoConfig.from_pretrained(
            repository.location, return_unused_kwargs=True, **hub_options, **options
        )
        if unknown := options.keys() & unused.keys():
            raise ModelError(f"{repository} has no option {min(unknown)!r}. Its options are in its {CONFIG}.")
        return config

    def build_whole(**options: Any) -> nn.Module:
        with quiet_transformers():
            config = configure(options)
            return (
                model_class.from_config(config)
                if model_class is transformers.AutoModel
                else model_class(config)
            )

    def encoder_weights(state: StateDict, **options: Any) -> StateDict:
        whole = build_whole(**options)
        encoder = _one_input(whole)
        if encoder is whole or not any("decoder." in name for name in state):
            return state
        assign(whole, state, "the checkpoint")
        return encoder.state_dict()

    def restore(**options: Any) -> Restored:
        with quiet_transformers():
            model, report = model_class.from_pretrained(
                repository.location,
                config=configure(options),
                weights_only=True,
                output_loading_info=True,
                **hub_options,
            )
        missing, unused = sorted(report["missing_keys"]), sorted(report["unexpected_keys"])
        if set(missing) >= dict(model.named_parameters()).keys():
            raise ModelError(
                f"None of the weights in {repository} belong to the model in its {CONFIG}. "
                "Fetch it again, or pass -o pretrained=false."
            )
        notes = []
        if missing:
            notes.append(f"{repository} has no weights for {first_few(missing, 1)}, so they are random.")
        if unused:
            notes.append(f"Weights in {repository} that the model does not use: {first_few(unused, 1)}.")
        return Restored(_one_input(model), tuple(notes))

    side, channels = settings.get("image_size"), settings.get("num_channels", 3)
    return Architecture(
        build=lambda **options: _one_input(build_whole(**options)),
        select=encoder_weights if settings.get("is_encoder_decoder") else None,
        shape=(channels, side, side) if isinstance(side, int) else None,
        weights=repository,
        restore=restore,
    )


def _one_input(model: Any) -> nn.Module:
    """A decoder needs inputs of its own, so the encoder stands for the model."""
    has_decoder = (
        getattr(model.config, "is_encoder_decoder", False) and model.main_input_name != "pixel_values"
    )
    return (model.get_encoder() if has_decoder else model).float()
