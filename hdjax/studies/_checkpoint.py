"""A directory of completed blocks. Each is a NumPy archive whose header identifies its study."""

import json
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hdjax.studies._grid import normalize_repr

FORMAT_VERSION = 2  # format 1 has only "format", "study" and "block" in its header
_LOCK_NAME = ".hdjax.lock"
_TEMPORARY_PATTERN = f".{'[0-9a-f]' * 32}.tmp"
_HINT = (
    "It was not modified: restore the original call, or choose another directory. "
    "hdjax.load_study reads a checkpoint without running it."
)


class Block(NamedTuple):
    part: int  # the index of the combination of static settings
    start: int
    stop: int
    batch_size: int


class Checkpoint:
    """The blocks that are in ``directory`` at construction. Only writing needs the lock."""

    def __init__(self, name: str, directory: Any) -> None:
        if not isinstance(directory, str | os.PathLike):
            raise TypeError(f"{name} must be the path of a directory, got {directory!r}")
        self.directory = Path(directory).expanduser().absolute()
        if self.directory.is_file():
            raise ValueError(f"{name} must be a directory, but {self.directory} is a file")
        self.headers: list[dict[str, Any]] = []
        self.stored_counts: dict[int, int] = {}  # of replicates, by part
        self._blocks: dict[Path, Block] = {}
        for path in self._list_blocks():
            self._read_header(path)

    def build_error(self, cause: str) -> ValueError:
        return ValueError(f"The checkpoint {self.directory} {cause}. {_HINT}")

    def check_identity(self, identity: dict[str, Any], owner: str) -> None:
        """Raise ValueError unless every block has ``identity``, which is that of ``owner``."""
        for header in self.headers:
            for name, expected in identity.items():
                stored = header["study"].get(name)
                if _normalize_field(stored) != _normalize_field(expected):
                    raise self.build_error(
                        f"does not match {owner}'s {name}: it has {stored}, not {expected}"
                    )

    def read_outputs(self, part: int, targets: Sequence[np.ndarray], axis: int) -> int:
        """Copy ``part``'s first replicates along ``axis`` of ``targets``, and return the count."""
        count = min(self.stored_counts.get(part, 0), targets[0].shape[axis])
        for path, block in self._blocks.items():
            if block.part == part and block.start < count:
                stop = min(block.stop, count)
                with self._open_block(path) as archive:
                    for i, target in enumerate(targets):
                        source = np.moveaxis(archive[f"arr_{i}"], axis, 0)[: stop - block.start]
                        np.moveaxis(target, axis, 0)[block.start : stop] = source
        return count

    def list_temporary_files(self) -> list[Path]:
        return list(self.directory.glob(_TEMPORARY_PATTERN))

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Exclude other writers, and delete the temporary files of a killed one."""
        import filelock

        self.directory.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.directory / _LOCK_NAME).acquire(blocking=False)
        except filelock.Timeout:
            raise self.build_conflict_error() from None
        with lock:
            if self._list_blocks() != list(self._blocks):
                raise self.build_conflict_error()
            for path in self.list_temporary_files():
                path.unlink()
            yield

    def build_conflict_error(self) -> ValueError:
        return ValueError(
            f"The checkpoint {self.directory} is in use by another study. Call again when that "
            "has ended, or choose another directory."
        )

    def write_block(
        self, metadata: dict[str, Any], block: Block, outputs: Sequence[np.ndarray]
    ) -> None:
        """Write ``block`` atomically and durably. The caller holds the lock."""
        header = {"format": FORMAT_VERSION, **metadata, "block": block}
        temporary_path = self.directory / f".{uuid.uuid4().hex}.tmp"
        try:
            with temporary_path.open("wb") as file:
                np.savez(file, *outputs, header=json.dumps(header))
                file.flush()
                os.fsync(file.fileno())
            name = f"block-{block.part:04}-{block.start:010}-{block.stop:010}.npz"
            temporary_path.replace(self.directory / name)
        finally:
            temporary_path.unlink(missing_ok=True)
        _sync_directory(self.directory)

    def _list_blocks(self) -> list[Path]:
        return sorted(self.directory.glob("block-*.npz"))

    def _read_header(self, path: Path) -> None:
        with self._open_block(path) as archive:
            header = json.loads(archive["header"].item())
            is_supported = header["format"] in range(1, FORMAT_VERSION + 1)
            block = Block(*header["block"]) if is_supported else None
        if block is None:
            raise self.build_error(
                f"has format {header['format']}, and this hdjax reads up to format {FORMAT_VERSION}"
            )
        stored_count = self.stored_counts.get(block.part, 0)
        if block.start > stored_count:
            raise self.build_error(f"is damaged: the block before {path.name} is missing")
        self.stored_counts[block.part] = max(stored_count, block.stop)
        self.headers.append(header)
        self._blocks[path] = block

    @contextmanager
    def _open_block(self, path: Path) -> Iterator[Any]:
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
                yield archive
        except Exception as error:  # damaged bytes can fail anywhere in zipfile, NumPy or json
            raise self.build_error(f"is damaged: {path.name} cannot be read ({error})") from error


def _normalize_field(field: Any) -> str:
    """Return a field of the identity as text. A label in format 1 may hold a memory address."""
    if isinstance(field, dict):
        field = {
            name: [normalize_repr(label) if isinstance(label, str) else label for label in labels]
            for name, labels in field.items()
        }
    return json.dumps(field)


def _sync_directory(directory: Path) -> None:
    """Make a rename in ``directory`` survive a power failure."""
    if os.name == "posix":  # Windows cannot open a directory
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
