"""Identifies weights by the content of their files, since a path can be overwritten."""

import contextlib
import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from kvcache_connector.client.errors import NotCacheable
from kvcache_connector.client.log import logger

_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf", "*.tensors")
# config.json is left out, since the namespace already has the config that is in effect.
_COMPANIONS = (
    "*.index.json",
    "*processor_config.json",
    "*quant*config.json",
    "*.py",
    "adapter_config.json",
    "params.json",
)
_READ_BYTES = 1 << 20
_THREADS = 16
_ANNOUNCE_BYTES = 1 << 30


@dataclass(frozen=True)
class _File:
    name: str
    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int
    """Unlike the time of modification, no program can set this back."""


@dataclass(frozen=True)
class Checkpoint:
    """The files of a model or an adapter at one moment. Equal ones have equal content."""

    folder: Path
    files: tuple[_File, ...]

    @classmethod
    def scan(cls, path: Path) -> "Checkpoint":
        """`path` is a folder, or one file such as a GGUF."""
        try:
            if path.is_file():
                # A GGUF may be the first of several files.
                siblings = path.parent.glob(f"*{path.suffix}") if "-of-" in path.name else []
                folder, paths = path.parent, {path, *siblings}
            elif paths := _matches(entries := list(path.iterdir()), _WEIGHTS):
                folder, paths = path, paths | _matches(entries, _COMPANIONS)
            else:
                raise NotCacheable(f"there are no weight files in {str(path)!r}")
            return cls(folder, tuple(_describe(file) for file in sorted(paths)))
        except (OSError, ValueError) as error:
            raise NotCacheable(f"cannot read the weights: {error}") from error

    def changed_since(self, moment_ns: int) -> bool:
        """Whether the same path could have led to other bytes at that moment."""
        folder = self.folder.absolute()
        paths = [*(folder / file.name for file in self.files), folder, *folder.parents]
        times = [file.changed_ns for file in self.files]
        try:
            times += [path.lstat().st_ctime_ns for path in paths if path.is_symlink()]
            # A new entry sets a folder's mtime and ctime. A move into place sets only its ctime.
            if (status := folder.stat()).st_ctime_ns != status.st_mtime_ns:
                times.append(status.st_ctime_ns)
        except OSError:
            return True
        return max(times) >= moment_ns

    def digest(self, memo_folder: Path) -> bytes:
        """SHA-256 over the files' names and content. The result is cached in `memo_folder`."""
        memo = memo_folder / hashlib.sha256(repr(self).encode(errors="replace")).hexdigest()
        with contextlib.suppress(OSError, ValueError):
            if len(known := bytes.fromhex(memo.read_text())) == hashlib.sha256().digest_size:
                return known
        digest = self._hash_content()
        with contextlib.suppress(OSError):  # Without a memo the next start is only slower.
            memo_folder.mkdir(parents=True, exist_ok=True)
            memo.write_text(digest.hex())
        return digest

    def _hash_content(self) -> bytes:
        if (size := sum(file.size for file in self.files)) >= _ANNOUNCE_BYTES:
            logger.info("kvcache: hashing %.1f GB of weights, once for these files", size / 1e9)
        paths = [self.folder / file.name for file in self.files]
        try:
            with ThreadPoolExecutor(_THREADS) as threads:
                hashes = list(threads.map(_hash_file, paths))
            unchanged = tuple(map(_describe, paths)) == self.files
        except OSError as error:
            raise NotCacheable(f"cannot read the weights: {error}") from error
        if not unchanged:
            raise NotCacheable(f"the files in {str(self.folder)!r} changed while being read")
        listing = [[path.name, content] for path, content in zip(paths, hashes, strict=True)]
        return hashlib.sha256(json.dumps(listing).encode()).digest()


def _matches(entries: list[Path], patterns: tuple[str, ...]) -> set[Path]:
    named = (path for path in entries if any(fnmatchcase(path.name, p) for p in patterns))
    return {path for path in named if path.is_file()}


def _describe(path: Path) -> _File:
    status: os.stat_result = path.stat()
    times = status.st_mtime_ns, status.st_ctime_ns
    return _File(path.name, status.st_dev, status.st_ino, status.st_size, *times)


def _hash_file(path: Path) -> str:
    content = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(_READ_BYTES):
            content.update(chunk)
    return content.hexdigest()
