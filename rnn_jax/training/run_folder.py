"""The folder that holds a run. docs/run-folder.md describes the format."""

import contextlib
import dataclasses
import io
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock
import numpy as np

from rnn_jax.errors import InputError
from rnn_jax.training.formats import FORMAT_KEY, FORMAT_VERSION, Description, damaged, read_description
from rnn_jax.training.settings import BY_STEPS, FREE_SETTINGS, TrainSettings
from rnn_jax.trees import Tree
from rnn_jax.writing import PARTIAL, write_whole

OR_OVERWRITE = "choose another --out, or replace it with --overwrite (overwrite=True)"

_LOCK, _DESCRIPTION = ".lock", "run.json"
_ANY_RUN = ("metrics.jsonl", "bad_batch.npz")
_FILES = {
    "text": (*_ANY_RUN, "held_out.npz", "report.html", "vocabulary.json"),
    "series": (*_ANY_RUN, "held_out.npz", "report.html", "series.json", "fitted.npz", "final.npz", "forecast.svg"),
    "sweep": ("results.json", "sweep.png"),
}
_CHECKPOINT = re.compile(r"(damaged-)?\d+(\.removed|\.orbax-checkpoint-tmp)?")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        if re.match(r"[A-Za-z][\w+.-]+:/", str(path)):
            raise InputError(
                f"a run needs a local or mounted folder, and {path} is an address: mount it, or copy the run"
            )
        self.path = Path(path)
        self.checkpoints = self.path / "checkpoints"
        self.metrics = self.path / "metrics.jsonl"
        self.description = self.path / _DESCRIPTION

    def describe(self) -> Description:
        if not self.description.is_file():
            raise InputError(
                f"{self.path} is not a run folder: it has no {_DESCRIPTION}. Give the --out of a training run"
            )
        return read_description(self.read_json(_DESCRIPTION), self.description)

    def held(self, overwrite: bool = False) -> Description | None:
        """The run that is here and is to stay, if any. Refuses a folder that holds something else. Writes nothing."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, not a folder: choose another --out")
        if not self.description.exists():
            if self.path.exists() and {p.name for p in self.path.iterdir()} - {_LOCK, _DESCRIPTION + PARTIAL}:
                raise InputError(f"{self.path} holds files that are not a training run: choose an empty or new --out")
            return None
        stored = self.read_json(_DESCRIPTION)
        if overwrite and isinstance(stored, dict) and stored.get(FORMAT_KEY) in range(1, FORMAT_VERSION + 1):
            return None
        return self.describe()

    def with_its_defaults[Settings: TrainSettings](self, settings: Settings, overwrite: bool) -> Settings:
        """What is left to a default keeps the value that the run began with, whatever the default is today."""
        if (old := self.held(overwrite)) is None or "steps" not in old.settings:
            return settings
        extended = settings.steps not in (None, old.settings["steps"])
        kept = {"steps", *old.defaulted} - set(BY_STEPS * extended)
        values: dict[str, Tree] = {name: old.settings.get(name) for name in settings.unset if name in kept}
        return dataclasses.replace(settings, **values)

    def check(self, new: Description, overwrite: bool) -> Description | None:
        """`held`, which must be this same run."""
        if (old := self.held(overwrite)) is None:
            return None
        if old.task != new.task:
            raise self.different(f"it is a {old.task} run")
        if lacking := [name for name in new.settings if name not in old.settings]:
            raise damaged(self.description, f"it lacks {lacking[0]!r}")
        free = {*FREE_SETTINGS, *(name for name in BY_STEPS if name in old.defaulted and name in new.defaulted)}
        differences = [
            (name in new.defaulted, f"--{name.replace('_', '-')} was {old.settings[name]} and is now {value}")
            for name, value in json.loads(json.dumps(new.settings)).items()
            if name not in free and old.settings[name] != value
        ]
        differences = differences or [
            (False, f"its {name} has changed")
            for name in new.data | old.data
            if old.data.get(name) != new.data.get(name)
        ]
        if differences:
            raise self.different("; ".join(text for _, text in sorted(differences)))
        return old

    def different(self, how: str) -> InputError:
        return InputError(f"{self.path} holds a different run: {how}. Repeat it as it was to resume it, {OR_OVERWRITE}")

    def clear(self) -> None:
        """Delete what the run here wrote, but for its description. The caller holds the lock."""
        if not self.description.exists():
            return
        task = self.read_json(_DESCRIPTION).get("task")
        members = self.path.glob("*seed=*") if task == "sweep" else ()
        for member in [RunFolder(path) for path in members if not path.is_symlink() and (path / _DESCRIPTION).exists()]:
            with member.locked():
                member.held(overwrite=True)
                member.clear()
                member.description.unlink()
            (member.path / _LOCK).unlink(missing_ok=True)
            _remove_if_empty(member.path)
        for path in self.checkpoints.glob("*"):
            if _CHECKPOINT.fullmatch(path.name):
                shutil.rmtree(path)
        _remove_if_empty(self.checkpoints)
        for name in _FILES.get(task, _ANY_RUN):
            (self.path / name).unlink(missing_ok=True)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path.resolve() / _LOCK)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"another process is training in {self.path}: stop it, or choose another --out") from None
        try:
            yield
        finally:
            lock.release()

    def write_description(self, description: Description) -> None:
        self.write(_DESCRIPTION, description.as_json())

    def write(self, name: str, content: Tree) -> None:
        """A dict of arrays to `.npz`, a JSON value to `.json`, and otherwise text."""
        if name.endswith(".npz"):
            buffer = io.BytesIO()
            np.savez(buffer, **content)
            data = buffer.getvalue()
        else:
            data = (json.dumps(content, indent=1) if name.endswith(".json") else content).encode()
        write_whole(self.path / name, data)

    def read_json(self, name: str) -> Tree:
        with self.reading(name) as path:
            return json.loads(path.read_bytes())

    def read_arrays(self, name: str) -> dict[str, np.ndarray]:
        """Empty if the file is missing or damaged, since a run can do much without it."""
        with contextlib.suppress(InputError), self.reading(name) as path, np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)
        return {}

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        try:
            yield self.path / name
        except Exception as error:
            raise InputError(f"{self.path / name} is missing or damaged ({error})") from error


def _remove_if_empty(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.rmdir()
