"""Hugging Face repositories, or local copies of them, and their files."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from skipscope._utils.files import expand_user
from skipscope.errors import ModelError, import_library

CONFIG = "config.json"
INDEX_SUFFIX = ".index.json"
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
HUB_OPTIONS = ("revision", "subfolder", "cache_dir", "local_files_only", "token")
"""Options that choose a repository's files, and say nothing of the architecture."""


@dataclass(frozen=True, slots=True)
class Repository:
    name: str
    """A name on the Hub, or the path of a folder."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Some of `HUB_OPTIONS`. Every file is fetched with them."""

    def __str__(self) -> str:
        revision = self.options.get("revision")
        return f"{self.name} (revision {revision})" if revision else self.name

    @property
    def is_local(self) -> bool:
        return os.path.isdir(expand_user(self.name))

    @property
    def location(self) -> str:
        """The name as the libraries take it."""
        return str(expand_user(self.name)) if self.is_local else self.name

    def fetch(self, *names: str) -> Path:
        """The first of these files that the repository has."""
        if (path := self.find(*names, required=True)) is None:
            raise ModelError(
                f"{self} holds no {' or '.join(names)}. Name another repository, or a file of weights."
            )
        return path

    def find(self, *names: str, required: bool = False) -> Path | None:
        """Like `fetch`, but None if they are missing. Offline, an uncached file is an error if `required`."""
        if self.is_local:
            folder = Path(self.location, self.options.get("subfolder", ""))
            return next((folder / name for name in names if (folder / name).is_file()), None)

        import_library("huggingface_hub")
        from huggingface_hub import hf_hub_download
        from huggingface_hub.utils import EntryNotFoundError, LocalEntryNotFoundError

        failure: Exception | None = None
        for name in names:
            try:
                return Path(hf_hub_download(self.name, name, **self.options))
            except LocalEntryNotFoundError as error:  # offline, the cache may have the next
                failure = error if required else None
            except EntryNotFoundError:
                continue
            except Exception as error:  # the hub's errors share no base class with its HTTP client's
                failure = error
                break
        if failure:
            raise ModelError(
                f"Cannot fetch {names[0]} of {self} from Hugging Face ({type(failure).__name__}). Check the "
                "name and your connection, log in if it is private, or download it and pass it as hf:FOLDER."
            ) from failure
        return None


WeightsSource = str | os.PathLike[str] | Repository


def locate(source: WeightsSource, options: Mapping[str, Any] | None = None) -> Repository | Path:
    """A folder or "hf:REPO" is a repository, and anything else is a file."""
    if isinstance(source, Repository):
        return source
    path = expand_user(source)
    if str(source).startswith("hf:") or os.path.isdir(path):
        return Repository(str(source).removeprefix("hf:"), options or {})
    if not os.path.isfile(path):
        raise ModelError(f"There is no file {source}. Give the path of a checkpoint, or hf:REPO.")
    return path


def weight_files(source: WeightsSource) -> list[Path]:
    """One file, or all the shards that an index lists."""
    location = locate(source)
    path = location if isinstance(location, Path) else location.fetch(*WEIGHT_FILES)
    if not path.name.endswith(INDEX_SUFFIX):
        return [path]
    shards = read_json(path).get("weight_map")
    names = list(shards.values()) if isinstance(shards, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise ModelError(f"{path} does not list shards that lie beside it. Fetch it again.")
    repository = Repository(str(path.parent)) if isinstance(location, Path) else location
    return [repository.fetch(name) for name in dict.fromkeys(names)]


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ModelError(f"Cannot read {path}: {error}. Fetch it again.") from error
