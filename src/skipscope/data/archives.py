"""The bytes of files that may be compressed, or lie in an archive.

torchvision's `extract_archive` is not used, since it writes to disk and has no size limit.
"""

import bz2
import gzip
import hashlib
import io
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

from skipscope._utils.files import atomic, cache_folder
from skipscope._utils.progress import Progress
from skipscope.errors import InputError, OutputError

MAX_BYTES = 8 * 2**30
"""The most that one file may hold, unpacked, if it is to lie in memory."""

SAMPLE_FRACTION = 1 / 32
"""Once this fraction of the limit is unpacked, the rest of a file is assumed to be compressed as much."""
MAX_KEPT_BYTES = 2**24  # a copy of this size costs next to nothing beside torch itself

OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open}
ARCHIVES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".zip")
READ_ERRORS = (OSError, EOFError, lzma.LZMAError, zlib.error, tarfile.TarError, zipfile.BadZipFile)


def plain_name(name: str) -> str:
    """A file's name in lower case, without its folders or a compression suffix."""
    return re.sub(r"\.(gz|xz|bz2)$", "", Path(name).name.lower())


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVES) and path.is_file()


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure to read `path` into a message that names it."""
    try:
        yield
    except READ_ERRORS as error:
        raise InputError(
            f"Cannot read {path}: {getattr(error, 'strerror', None) or error}. "
            "Check that it is complete and that you may read it, or fetch it again."
        ) from error


def check_size(size: int, name: object) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{name} holds more than {MAX_BYTES / 2**30:g} GiB, the limit for data in memory. "
            "Use a part of it, or a folder of images, which streams."
        )


def read_file(path: Path) -> bytes:
    """A file's unpacked content. xz and bzip2 are slow, so what they give is kept in the cache."""
    with reading(path):
        status = path.stat()
        check_size(status.st_size, path)
        key = f"{path.resolve()} {status.st_size} {status.st_mtime_ns}"
        cached = cache_folder() / "unpacked" / hashlib.sha256(os.fsencode(key)).hexdigest()[:32]
        if cached.is_file():
            return cached.read_bytes()
        with path.open("rb") as stream:
            content = b"".join(_chunks(stream, path.name, status.st_size))
    if path.suffix.lower() in (".xz", ".bz2") and len(content) > 2**20:
        with suppress(OutputError), atomic(cached) as scratch:
            scratch.write_bytes(content)
    return content


@dataclass(frozen=True)
class StoredFile:
    """A file within the size limit, to be read several times. A small one is copied into memory."""

    path: Path
    stamp: tuple[int, int]
    content: bytes | None

    @classmethod
    def of(cls, path: Path) -> Self:
        with reading(path), path.open("rb") as stream:
            size, _ = stamp = _stamp(path)
            check_size(size, path)
            if path.suffix.lower() in OPENERS:
                size = sum(map(len, _chunks(stream, path.name, size)))
        return cls(path, stamp, read_file(path) if size <= MAX_KEPT_BYTES else None)

    def open(self) -> IO[bytes]:
        if self.content is not None:
            return io.BytesIO(self.content)
        stream: IO[bytes] = OPENERS.get(self.path.suffix.lower(), open)(self.path, "rb")
        return stream

    def has_changed(self) -> bool:
        return self.content is None and not (self.path.is_file() and _stamp(self.path) == self.stamp)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def read_members(source: Path, pattern: str, progress: Progress) -> dict[str, bytes]:
    """The files of a folder or archive whose plain names match. Nothing is extracted to disk."""
    found: dict[str, bytes] = {}
    with reading(source):
        if source.is_dir():
            # Backwards, so that an unpacked file wins over its compressed copy.
            paths = {plain_name(path.name): path for path in sorted(source.iterdir(), reverse=True)}
            paths = {
                name: path for name, path in paths.items() if re.fullmatch(pattern, name) and path.is_file()
            }
            for name, path in paths.items():
                found[name] = read_file(path)
                progress(f"Reading {source.name}", len(found), len(paths))
        else:
            for name, size, stream in _members(source):
                if re.fullmatch(pattern, plain_name(name)):
                    check_size(size + sum(map(len, found.values())), source)
                    found[plain_name(name)] = b"".join(_chunks(stream, name))
    return found


def _members(archive: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            for entry in zipped.infolist():
                if not entry.is_dir():
                    with zipped.open(entry) as stream:
                        yield entry.filename, entry.file_size, stream
    else:
        with tarfile.open(archive) as tar:
            for member in tar:
                if member.isfile() and (content := tar.extractfile(member)):
                    yield member.name, member.size, content


def _chunks(packed: IO[bytes], name: str, packed_size: int = 0) -> Iterator[bytes]:
    """The unpacked content. With `packed_size`, a file that is bound to pass the limit is refused early."""
    opener = OPENERS.get(Path(name).suffix.lower())
    stream, size = opener(packed) if opener else packed, 0
    while chunk := stream.read(2**20):
        check_size(size := size + len(chunk), name)
        if packed_size and size > SAMPLE_FRACTION * MAX_BYTES:
            check_size(size * packed_size // packed.tell(), f"To judge by its first part, {name}")
        yield chunk
