"""The tokenizer that is stored with a model's weights or its config."""

import sys
from dataclasses import dataclass, field
from typing import Any

from skipscope.errors import wrap_user_errors
from skipscope.models.building import Loaded
from skipscope.models.hub import quiet_transformers
from skipscope.models.repository import HUB_OPTIONS, Repository, locate

_FILES = (
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "tokenizer.model",
    "spiece.model",
    "tokenizer_config.json",
)


@dataclass(frozen=True)
class Tokenizer:
    repository: Repository
    library: Any = field(repr=False)
    """That of transformers."""

    def encode(self, text: str) -> list[int]:
        with quiet_transformers(), wrap_user_errors(f"The tokenizer of {self.repository} failed"):
            return self.library(text, add_special_tokens=False)["input_ids"]

    @property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that it puts before and after each sequence."""
        encoded = self.library("a", return_special_tokens_mask=True)
        ids, special = encoded["input_ids"], encoded["special_tokens_mask"]
        if all(special):
            return [], []
        return ids[: special.index(0)], ids[len(ids) - special[::-1].index(0) :]

    @property
    def mask_id(self) -> int | None:
        return self.library.mask_token_id


def find_tokenizer(loaded: Loaded, weights: str | None) -> Tokenizer | None:
    """From the repository of the weights, or else from the one of which transformers built the model."""
    options = {name: value for name, value in loaded.options.items() if name in HUB_OPTIONS}
    places = [locate(weights, options)] if weights else []
    if transformers := sys.modules.get("transformers"):
        parts = (each for each in loaded.model.modules() if isinstance(each, transformers.PreTrainedModel))
        places += [Repository(each.name_or_path, options) for each in parts if each.name_or_path][:1]
    for place in places:
        if isinstance(place, Repository) and place.find(*_FILES):  # without files, it would make an empty one
            advice = "Fetch it again, or tokenise the text yourself and pass the ids as a .npy file."
            with (
                quiet_transformers() as library,
                wrap_user_errors(f"Cannot load the tokenizer of {place}", advice),
            ):
                found = library.AutoTokenizer.from_pretrained(
                    place.location, trust_remote_code=False, **place.options
                )
            return Tokenizer(place, found)
    return None
