"""The forms in which a model and its data may be passed, and how the two are fitted together."""

from dataclasses import dataclass, replace

from torch import nn

from skipscope.data import Data, fit_preprocessing
from skipscope.data.arrays import looks_like_regression
from skipscope.data.image_scan import with_pixel_range
from skipscope.data.sets import OWN_LOOP, match_classes, with_numbered_classes
from skipscope.data.splits import pixel_range_of
from skipscope.errors import InputError, ModelError
from skipscope.loading.model import materialise
from skipscope.models import replace_head
from skipscope.models.building import Loaded
from skipscope.models.probing import count_outputs, discover, is_detector, layouts_of
from skipscope.preprocessing import Preprocessing
from skipscope.runs.recipe import Recipe


@dataclass(frozen=True, kw_only=True)
class ModelAndData:
    """A model, and data whose labels index its outputs."""

    model: nn.Module
    data: Data
    preprocessing: Preprocessing
    class_ids: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()


def split(data: Data, recipe: Recipe) -> Data:
    """What a run trains on, and what it holds out."""
    spare = len(data.train) > len(data.classes)
    if recipe.validation and spare:
        data = data.with_validation(recipe.validation, seed=recipe.seed)
    return data.few_labels(recipe.labels_per_class, seed=recipe.seed) if recipe.labels_per_class else data


def pair_for_training(model: Loaded | nn.Module, data: Data, *, raw: bool, seed: int) -> ModelAndData:
    """Keep a trained head only for the classes that it knows, and otherwise give the model a new one."""
    network, preprocessing = module_of(model), _training_preprocessing(model, data, raw)
    shape = preprocessing.shape
    materialise(network, shape)
    if looks_like_regression(data) and not _was_built_for(model, shape, data):
        raise InputError(
            f"The labels of {data.name} are {len(data.classes):,} different numbers, many of which occur "
            f"only once, so this looks like regression. {OWN_LOOP} If they are classes, give them names."
        )
    if raw and _labels_index_outputs(model, shape, data):
        data = with_numbered_classes(data)
    if len(data.classes) < 2:
        raise InputError(f"{data.name} has only one class, so there is nothing to learn. Add another.")
    pairing = ModelAndData(model=network, data=data, preprocessing=preprocessing)
    if not isinstance(model, Loaded):
        return pairing
    if model.classes and len(model.classes) == len(data.classes):
        try:
            matched = match_classes(data, model.classes, model.class_ids)
            return replace(pairing, data=matched, class_ids=model.class_ids)
        except InputError:
            pass
    elif not model.pretrained or _has_head_for(model.model, shape, len(data.classes)):
        return pairing
    head = replace_head(model.model, len(data.classes), input_shape=shape, seed=seed)
    return replace(
        pairing, notes=(f"Replaced the head, {head}, with a new one for {len(data.classes)} classes.",)
    )


def _training_preprocessing(model: Loaded | nn.Module, data: Data, raw: bool) -> Preprocessing:
    """A run records the table that it trains on. Other columns than its weights know are scaled afresh."""
    preprocessing = with_pixel_range(preprocessing_for(model, data, raw), pixel_range_of(data.train))
    if data.table is None:
        return preprocessing
    known = preprocessing.table
    if known and known.features != data.table.features and preprocessing.mean and not data.table.image:
        return fit_preprocessing(data, preprocessing.shape)
    return replace(preprocessing, table=data.table)


def _labels_index_outputs(model: Loaded | nn.Module, shape: tuple[int, ...], data: Data) -> bool:
    """Whether labels such as 3 and 7 mean the model's outputs 3 and 7, rather than its first two."""
    classes = with_numbered_classes(data).classes
    if classes == data.classes:
        return False
    if isinstance(model, Loaded) and model.classes:
        numbered = any(name.isdecimal() for name in model.classes)
        return model.classes == classes if numbered else len(model.classes) == len(classes)
    if isinstance(model, Loaded) and model.pretrained:  # any other head is replaced
        return _has_head_for(model.model, shape, len(classes))
    outputs = count_outputs(module_of(model), shape)
    return outputs is None or max(outputs, 2) >= len(classes)


def _was_built_for(model: Loaded | nn.Module, shape: tuple[int, ...], data: Data) -> bool:
    """Whether the model has an output for each class, other than by being fitted to the data just now."""
    if isinstance(model, Loaded) and model.classes:
        return len(model.classes) >= len(data.classes)
    outputs = count_outputs(module_of(model), shape) or 0
    return outputs > len(data.classes) if isinstance(model, Loaded) else outputs >= len(data.classes)


def _has_head_for(model: nn.Module, shape: tuple[int, ...], classes: int) -> bool:
    outputs = count_outputs(model, shape)
    return outputs is None or max(outputs, 2) == classes  # one log-odds serves two classes


def preprocessing_for(model: Loaded | nn.Module, data: Data, raw: bool) -> Preprocessing:
    """What the weights expect, if that is known. Otherwise data is standardised, unless it is `raw`."""
    if isinstance(model, Loaded):
        if model.preprocessing:
            return model.preprocessing
        shape, tokens = model.input_shape or data.shape, model.vocabulary is not None
    elif trial := discover(module_of(model), layouts_of(data.shape)):
        shape, tokens = trial.shape, trial.vocabulary is not None
    else:
        shape, tokens = data.shape, False
    if tokens and len(data.shape) == 3:
        raise InputError(f"The model takes token ids, not the images of {data.name}. Pass rows of ids.")
    if tokens:
        return Preprocessing(shape=data.shape, mean=(), std=())
    return Preprocessing(shape=shape, mean=(0.0,), std=(1.0,)) if raw else fit_preprocessing(data, shape)


def module_of(model: object) -> nn.Module:
    model = model.model if isinstance(model, Loaded) else model
    if not isinstance(model, nn.Module):
        raise ModelError(f"Expected a model's name or a torch.nn.Module, got {type(model).__name__}.")
    if is_detector(model):
        raise ModelError(
            "This is a detector, not a classifier. Use `skipscope detect`, or skipscope.detection."
        )
    return model
