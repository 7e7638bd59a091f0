"""Checkpoints, written by orbax into one folder for each step."""

import errno
import logging
import os
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from rnn_jax import trees
from rnn_jax.errors import InputError
from rnn_jax.training.run_folder import RunFolder
from rnn_jax.trees import Tree

KEPT = 2  # the newest ones, besides the best

log = logging.getLogger(__name__)


class Checkpoint(NamedTuple):
    step: int
    arrays: dict[str, np.ndarray]  # by path, such as `params.layer.0.w_h`
    best_step: int | None
    latest_step: int  # of the run, which is later than `step` for its best checkpoint

    def restore(self, template: Tree, prefix: str = "") -> Tree:
        """The arrays under `prefix`, in the structure of `template`, whose shapes they must have."""
        wanted = {prefix + name: leaf for name, leaf in trees.named_leaves(template).items() if leaf.size}
        stored = {name: v for name, v in self.arrays.items() if name.startswith(prefix)}
        for name in sorted(wanted | stored):
            needs, has = (f"shape {d[name].shape}" if name in d else "no such array" for d in (wanted, stored))
            if needs != has:
                raise InputError(
                    f"the checkpoint does not fit the model: for {name} it has {has}, and the model {needs}"
                )
        leaves = trees.named_leaves(template).items()
        return jax.tree.unflatten(
            jax.tree.structure(template),
            [stored.get(prefix + name, np.zeros(leaf.shape)).astype(leaf.dtype) for name, leaf in leaves],
        )


def saved_steps(folder: Path) -> list[int]:
    """Orbax gives a checkpoint its final name only when it is complete."""
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())


def save_checkpoint(folder: Path, step: int, state: Tree, best_step: int | None) -> None:
    """Every process calls this. Older checkpoints go only after the new one is whole."""
    from orbax.checkpoint import v1 as orbax

    arrays = {name: np.asarray(leaf) for name, leaf in trees.named_leaves(state).items() if leaf.size}
    # Orbax checks its own index, but not the arrays' bytes.
    metadata: dict[str, Any] = {"sha256": trees.fingerprint(arrays), "best_step": best_step}
    try:
        orbax.save(folder.absolute() / str(step), arrays, custom_metadata=metadata)
    except (OSError, ValueError) as error:  # tensorstore reports the system's errors as ValueError
        _remove_all_but(folder, saved_steps(folder))
        wrapped = re.search(r"os_error_code='(\d+)'", str(error))
        code = int(wrapped[1]) if wrapped else getattr(error, "errno", None)
        reason = "the disk is full" if code == errno.ENOSPC else os.strerror(code) if code else str(error)[:200]
        raise InputError(
            f"cannot write a checkpoint to {folder}: {reason}. Earlier checkpoints are intact; make room and run the "
            "same command again"
        ) from error
    _remove_all_but(folder, [*saved_steps(folder)[-KEPT:], best_step])


def load_checkpoint(folder: Path, *, best: bool = False) -> Checkpoint | None:
    """The newest checkpoint that is whole, or the best one that it knows of. None if none was ever written."""
    steps = saved_steps(folder)
    for step in reversed(steps):
        if (checkpoint := _read(folder, step)) is None:
            continue
        if not best or checkpoint.best_step in (None, step):
            return checkpoint
        if (checkpoint := _read(folder, checkpoint.best_step)) is None:
            raise InputError(f"the best checkpoint in {folder} is missing or damaged: use --latest")
        return checkpoint._replace(latest_step=step)
    if steps:
        raise InputError(f"every checkpoint in {folder} is damaged: restore a copy, or train into another --out")
    return None


def stored_checkpoint(folder: RunFolder, best: bool) -> Checkpoint:
    checkpoint = load_checkpoint(folder.checkpoints, best=best)
    if checkpoint is None:
        raise InputError(f"{folder.path} has no checkpoint yet: let its training command run, or run it again")
    return checkpoint


def set_aside_after(folder: Path, step: int) -> None:
    """Clear the way for a run that resumes at `step`. Checkpoints that could not be read are renamed, not deleted."""
    if jax.process_index() == 0:
        for later in [s for s in saved_steps(folder) if s > step]:
            damaged = folder / f"damaged-{later}"
            shutil.rmtree(damaged, ignore_errors=True)
            (folder / str(later)).rename(damaged)
    _remove_all_but(folder, saved_steps(folder))


def _read(folder: Path, step: Any) -> Checkpoint | None:
    from orbax.checkpoint import v1 as orbax

    path = folder.absolute() / str(step)
    try:
        arrays = orbax.load(path)
        metadata = orbax.checkpointables_metadata(path).custom_metadata
        if metadata["sha256"] == trees.fingerprint(arrays):
            return Checkpoint(step, arrays, metadata["best_step"], step)
    except Exception:  # damage surfaces as many types
        log.debug("cannot read %s", path, exc_info=True)
    log.warning("The checkpoint of step %d in %s is damaged and is passed over.", step, folder)
    return None


def _remove_all_but(folder: Path, steps: list[Any]) -> None:
    """Remove the other checkpoints, and the remains of unfinished ones."""
    if jax.process_index() != 0:
        return
    for path in folder.glob("[0-9]*"):
        if path.name.isdecimal() and int(path.name) not in steps:
            path = path.rename(path.with_suffix(".removed"))  # half a deletion must not look like a checkpoint
        if path.suffix in (".removed", ".orbax-checkpoint-tmp"):
            shutil.rmtree(path, ignore_errors=True)
