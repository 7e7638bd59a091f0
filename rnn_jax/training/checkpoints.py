"""Checkpoints, written by orbax into one folder for each step."""

import contextlib
import errno
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Container, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from rnn_jax import trees
from rnn_jax.errors import InputError
from rnn_jax.training.run_folder import RunFolder
from rnn_jax.trees import Tree
from rnn_jax.weights import as_arrays, as_model

KEPT = 2  # the newest ones, besides the best

log = logging.getLogger(__name__)


class Checkpoint(NamedTuple):
    step: int
    arrays: dict[str, np.ndarray]  # by path, such as `params.layer.0.w_h`
    best_step: int | None
    latest_step: int  # of the run, which is later than `step` for its best checkpoint
    trial: dict[str, Tree] | None = None  # for replay.py

    def restore(self, template: Tree, prefix: str = "") -> Tree:
        """The arrays under `prefix`, in the structure of `template`, whose shapes they must have."""
        template = as_arrays(template)
        leaves = {prefix + name: leaf for name, leaf in trees.named_leaves(template).items()}
        wanted = {
            n: jax.eval_shape(jax.random.key_data, v) if trees.is_key(v) else v for n, v in leaves.items() if v.size
        }
        stored = {name: v for name, v in self.arrays.items() if name.startswith(prefix)}
        for name in sorted(wanted | stored):
            needs, has = (f"shape {d[name].shape}" if name in d else "no such array" for d in (wanted, stored))
            if needs != has:
                raise InputError(
                    f"the checkpoint does not fit the model: for {name} it has {has}, and the model {needs}"
                )

        def restored(name: str, like: Tree) -> Tree:
            if trees.is_key(like):
                return jax.random.wrap_key_data(jax.numpy.asarray(stored[name]), dtype=like.dtype)
            return stored.get(name, np.zeros(like.shape)).astype(like.dtype)

        return as_model(jax.tree.unflatten(jax.tree.structure(template), [restored(*leaf) for leaf in leaves.items()]))


def saved_steps(folder: Path) -> list[int]:
    """Orbax gives a checkpoint its final name only when it is complete."""
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())


def save_checkpoint(folder: Path, step: int, state: Tree, best_step: int | None, trial: Tree = None) -> None:
    """Every process calls this. Older checkpoints go only after the new one has been read back whole."""
    from orbax.checkpoint import v1 as orbax

    arrays = {name: trees.on_host(leaf) for name, leaf in trees.named_leaves(state).items() if leaf.size}
    # Orbax checks its own index, but not the arrays' bytes.
    metadata: dict[str, Tree] = {"sha256": trees.fingerprint(arrays), "best_step": best_step, "trial": trial}
    try:
        folder.mkdir(exist_ok=True)
        with _plainly_named(folder) as plain:
            orbax.save(plain / str(step), arrays, custom_metadata=metadata)
    except (OSError, ValueError) as error:  # tensorstore reports the system's errors as ValueError
        _remove_all_but(folder, saved_steps(folder))
        wrapped = re.search(r"os_error_code='(\d+)'", str(error))
        code = int(wrapped[1]) if wrapped else getattr(error, "errno", None)
        reason = "the disk is full" if code == errno.ENOSPC else os.strerror(code) if code else str(error)[:200]
        raise InputError(
            f"cannot write a checkpoint to {folder}: {reason}. Earlier checkpoints are intact; make room and run the "
            "same command again"
        ) from error
    if _read(folder, step) is None:
        _remove_all_but(folder, [other for other in saved_steps(folder) if other != step])
        raise InputError(f"a checkpoint that was just written to {folder} cannot be read back: train on another disk")
    _remove_all_but(folder, [*saved_steps(folder)[-KEPT:], best_step])


def load_checkpoint(folder: Path) -> Checkpoint | None:
    """The newest one that is whole. None if none was ever written."""
    steps = saved_steps(folder)
    for step in reversed(steps):
        if (checkpoint := _read(folder, step)) is not None:
            return checkpoint
    if steps:
        raise InputError(f"every checkpoint in {folder} is damaged: restore a copy, or train afresh with --overwrite")
    return None


def best_checkpoint(folder: Path, latest: Checkpoint) -> Checkpoint | None:
    """The best one that the latest knows of. None if it is missing or damaged."""
    best = latest if latest.best_step is None or latest.best_step == latest.step else _read(folder, latest.best_step)
    return best and best._replace(latest_step=latest.step)


def stored_checkpoint(folder: RunFolder, best: bool = False) -> Checkpoint:
    checkpoint = load_checkpoint(folder.checkpoints)
    if checkpoint is None:
        raise InputError(f"{folder.path} has no checkpoint yet: let its training command run, or run it again")
    if best and (checkpoint := best_checkpoint(folder.checkpoints, checkpoint)) is None:
        raise InputError(f"the best checkpoint in {folder.path} is missing or damaged: use --latest (best=False)")
    return checkpoint


def set_aside_after(folder: Path, step: int) -> None:
    """Clear the way for a run that resumes at `step`. Checkpoints that could not be read are renamed, not deleted."""
    if jax.process_index() == 0:
        for later in [s for s in saved_steps(folder) if s > step]:
            damaged = folder / f"damaged-{later}"
            shutil.rmtree(damaged, ignore_errors=True)
            (folder / str(later)).rename(damaged)
    _remove_all_but(folder, saved_steps(folder))


def _read(folder: Path, step: int) -> Checkpoint | None:
    from orbax.checkpoint import v1 as orbax

    try:
        with _plainly_named(folder) as plain:
            arrays = orbax.load(plain / str(step))
            metadata = orbax.checkpointables_metadata(plain / str(step)).custom_metadata
        if metadata["sha256"] == trees.fingerprint(arrays):
            return Checkpoint(step, arrays, metadata["best_step"], step, metadata.get("trial"))
    except Exception:  # damage surfaces as many types
        log.debug("cannot read step %s in %s", step, folder, exc_info=True)
    log.warning("The checkpoint of step %d in %s is missing or damaged, and is passed over.", step, folder)
    return None


@contextlib.contextmanager
def _plainly_named(folder: Path) -> Iterator[Path]:
    """Orbax reads a path as a pattern and as an address, so an unusual one is reached through a link."""
    folder = folder.resolve()
    if os.name == "nt" or re.fullmatch(r"[\w /.,=+-]*", str(folder), re.ASCII):
        yield folder
        return
    with tempfile.TemporaryDirectory() as place:
        (link := Path(place, folder.name)).symlink_to(folder)
        yield link


def _remove_all_but(folder: Path, steps: Container[int | None]) -> None:
    """Remove the other checkpoints, and the remains of unfinished ones."""
    if jax.process_index() != 0:
        return
    for path in folder.glob("[0-9]*"):
        if path.name.isdecimal() and int(path.name) not in steps:
            path = path.rename(path.with_suffix(".removed"))  # half a deletion must not look like a checkpoint
        if path.suffix in (".removed", ".orbax-checkpoint-tmp"):
            shutil.rmtree(path, ignore_errors=True)
