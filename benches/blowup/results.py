"""A folder of results, saved after every batch, that a later run can add to."""

import fcntl
import weakref
from pathlib import Path
from typing import Any

import msgspec

from benches.blowup.records import Section
from benches.common.errors import BenchError

_FORMAT = 1


class _Document(msgspec.Struct):
    format: int
    sections: list[Section]


class Results:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._file = folder / "results.json"
        self.sections = self._read() if self._file.exists() else []

    @classmethod
    def for_writing(cls, folder: Path) -> "Results":
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("w")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            raise BenchError(f"another run is writing to {folder}") from None
        results = cls(folder)
        weakref.finalize(results, lock.close)
        return results

    def section(self, experiment: str, model: str, settings: dict[str, Any]) -> Section:
        """Continues the section of an earlier run, if that ran with the same settings."""
        for index, old in enumerate(self.sections):
            if (old.experiment, old.model) != (experiment, model):
                continue
            if not old.batches and not old.timings_ms:
                del self.sections[index]
                break
            for name in sorted(settings.keys() | old.settings.keys()):
                if old.settings.get(name) != settings.get(name):
                    raise BenchError(
                        f"{self._file} has {experiment} on {model} with {name} = "
                        f"{old.settings.get(name)}, not {settings.get(name)}; choose another --out"
                    )
            return old
        self.sections.append(Section(experiment, model, settings))
        return self.sections[-1]

    def save(self) -> None:
        draft = self._file.with_suffix(".part")
        draft.write_bytes(msgspec.json.encode(_Document(_FORMAT, self.sections)))
        draft.replace(self._file)

    def _read(self) -> list[Section]:
        try:
            document = msgspec.json.decode(self._file.read_text("utf-8-sig"), type=_Document)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise BenchError(f"{self._file} is not a file of results: {error}") from error
        if document.format != _FORMAT:
            raise BenchError(f"{self._file} has format {document.format}, not {_FORMAT}")
        return document.sections
