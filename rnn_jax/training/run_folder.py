"""The folder that holds a run. docs/run-folder.md describes the format."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from rnn_jax.errors import InputError
from rnn_jax.training.settings import FREE_SETTINGS

FORMAT_VERSION = 1
_LOCK, _DESCRIPTION, _PARTIAL = ".lock", "run.json", ".partial"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.checkpoints = self.path / "checkpoints"
        self.metrics = self.path / "metrics.jsonl"

    def describe(self) -> dict[str, Any]:
        """The contents of run.json: the task, the settings and the data's hashes."""
        if not (self.path / _DESCRIPTION).is_file():
            raise InputError(
                f"{self.path} is not a run folder: it has no {_DESCRIPTION}. Give the --out of a training run"
            )
        description = self.read_json(_DESCRIPTION)
        version = description.get("rnn_jax_format") if isinstance(description, dict) else None
        if not isinstance(version, int):
            raise InputError(f"{self.path} is not a run folder: its {_DESCRIPTION} was not written by rnn_jax")
        if version > FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format {version} and this release reads {FORMAT_VERSION}: upgrade rnn_jax"
            )
        return description

    def check(self, task: str, settings: dict[str, Any], data: dict[str, Any]) -> dict[str, Any] | None:
        """Refuse a folder that holds anything but this same run.

        Returns its description, if it has one. Writes nothing.
        """
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, not a folder: choose another --out")
        if not (self.path / _DESCRIPTION).exists():
            if self.path.exists() and {p.name for p in self.path.iterdir()} - {_LOCK, _DESCRIPTION + _PARTIAL}:
                raise InputError(f"{self.path} holds files that are not a training run: choose an empty or new --out")
            return None
        old = self.describe()
        differences = [] if old["task"] == task else [f"it is a {old['task']} run"]
        differences = differences or [
            f"--{name.replace('_', '-')} was {old['settings'].get(name)} and is now {value}"
            for name, value in json.loads(json.dumps(settings)).items()
            if name not in FREE_SETTINGS and old["settings"].get(name, value) != value
        ]
        differences = differences or [
            f"its {name} has changed" for name in data | old["data"] if old["data"].get(name) != data.get(name)
        ]
        if differences:
            raise InputError(
                f"{self.path} holds a different run: {'; '.join(differences)}. Repeat its settings and data to resume "
                "it, or choose another --out"
            )
        return old

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / _LOCK)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"another process is training in {self.path}: stop it, or choose another --out") from None
        try:
            yield
        finally:
            lock.release()

    def write_description(self, task: str, settings: dict[str, Any], data: dict[str, Any]) -> None:
        self.write(_DESCRIPTION, {"rnn_jax_format": FORMAT_VERSION, "task": task, "settings": settings, "data": data})

    def write(self, name: str, content: Any) -> None:
        """Write a whole file or none of it: a dict of arrays to `.npz`, a JSON value to `.json`, and otherwise text."""
        if name.endswith(".npz"):
            buffer = io.BytesIO()
            np.savez(buffer, **content)
            data = buffer.getvalue()
        else:
            data = (json.dumps(content, indent=1) if name.endswith(".json") else content).encode()
        partial = self.path / (name + _PARTIAL)
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self.path / name)

    def read_json(self, name: str) -> Any:
        with self._reading(name) as path:
            return json.loads(path.read_bytes())

    def read_arrays(self, name: str) -> dict[str, np.ndarray]:
        with self._reading(name) as path, np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)

    @contextmanager
    def _reading(self, name: str) -> Iterator[Path]:
        try:
            yield self.path / name
        except Exception as error:
            raise InputError(f"{self.path / name} is missing or damaged ({error})") from error
