"""A run's description, as run.json holds it, and reading those of earlier formats."""

from pathlib import Path
from typing import NamedTuple

from rnn_jax.errors import InputError
from rnn_jax.trees import Tree

FORMAT_VERSION = 2
FORMAT_KEY = "rnn_jax_format"


class Description(NamedTuple):
    task: str
    settings: dict[str, Tree]  # the values in force
    defaulted: list[str]  # the settings that the command did not give
    data: dict[str, Tree]  # hashes, by the name that a message gives them

    def as_json(self) -> dict[str, Tree]:
        return {FORMAT_KEY: FORMAT_VERSION} | self._asdict()


def read_description(stored: Tree, path: Path) -> Description:
    version = stored.get(FORMAT_KEY) if isinstance(stored, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path.parent} is not a run folder: its {path.name} has no {FORMAT_KEY}")
    if version > FORMAT_VERSION:
        raise InputError(f"{path.parent} has format {version} and this release reads {FORMAT_VERSION}: upgrade rnn_jax")
    try:
        stored = _from_format_1(stored) if version == 1 else stored
        return Description(
            str(stored["task"]), dict(stored["settings"]), list(stored["defaulted"]), dict(stored["data"])
        )
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(path, f"it lacks {error}" if isinstance(error, KeyError) else str(error)) from error


def damaged(path: Path, reason: str) -> InputError:
    return InputError(f"{path} is damaged: {reason}. Restore it from a copy, or train afresh with --overwrite")


def _from_format_1(stored: dict[str, Tree]) -> dict[str, Tree]:
    """Format 1 has null for a default. These are the rules that filled it in; they must never change."""
    task, given = stored["task"], stored["settings"]
    if task == "sweep":
        added = {"--consecutive": False, "--known": [], "--members": 3} if "--horizon" in stored["data"] else {}
        return stored | {"defaulted": [], "data": stored["data"] | added}
    if task == "series":
        given = given | {"time": None, "consecutive": False, "known": [], "id": None, "members": 3}
    steps, optimizer = given["steps"], given["optimizer"]
    lr = {"sgd": 0.5, "momentum": 0.05, "nesterov": 0.05}.get(optimizer, 3e-3)
    if "unit" in given and optimizer.startswith("adam"):
        size = max(1, given["hidden"] / 256) * given["layers"] ** 0.5
        rate = {"lstm": 0.025, "gru": 0.015, "ln-lstm": 0.02}.get(given["cell"], 0.005)
        lr = rate * min(1, given["batch"] * given["window"] / 4096) ** 0.25 / size
    defaults = {
        "lr": lr,
        "weight_decay": 0.1 * (optimizer == "adamw"),
        "warmup": min(100, steps // 20) if given["schedule"] == "cosine" else 0,
        "eval_every": min(1000, max(10, steps // 25 if "horizon" in given else -(-steps // 5))),
    }
    defaults = {name: value for name, value in defaults.items() if given[name] is None}
    return stored | {"settings": given | defaults, "defaulted": list(defaults)}
