"""A grid of settings over several seeds."""

import hashlib
import itertools
import json
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rnn_jax.diagnostics.history import without_nan
from rnn_jax.errors import InputError, require_range
from rnn_jax.training.formats import Description
from rnn_jax.training.functions import code_fingerprint
from rnn_jax.training.run_folder import RunFolder
from rnn_jax.training.train import Diverged
from rnn_jax.trees import Tree
from rnn_jax.writing import table

MAX_MEMBERS = 10_000
SAME_RESULT = 1e-3  # the share by which two runs of one member may differ
RESULTS = "results.json"

log = logging.getLogger(__name__)


class Row(NamedTuple):
    settings: dict[str, object]
    losses: list[float]  # by seed; NaN where the run diverged

    @property
    def label(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.settings.items())

    @property
    def finite(self) -> list[float]:
        return [loss for loss in self.losses if math.isfinite(loss)]

    @property
    def median(self) -> float:
        """A diverged seed counts as the worst."""
        return float(np.median(np.nan_to_num(self.losses, nan=np.inf, posinf=np.inf)))

    @property
    def variance(self) -> float:
        return float(np.var(self.finite, ddof=1)) if len(self.finite) > 1 else math.nan


@dataclass(frozen=True, repr=False)
class Sweep:
    rows: list[Row]
    stored: int = 0  # results that were read from the folder, not run now

    @property
    def best(self) -> Row:
        return min(self.rows, key=lambda row: row.median)

    def within_noise(self, row: Row) -> bool:
        """Whether Welch's t-test, at 5%, fails to tell the row from the best one."""
        from scipy import stats

        if math.isnan(row.variance + self.best.variance) or not math.isfinite(row.median):
            return False
        if row.variance + self.best.variance == 0:
            return row.median == self.best.median
        moments = [v for r in (row, self.best) for v in (np.mean(r.finite), r.variance**0.5, len(r.finite))]
        return bool(stats.ttest_ind_from_stats(*moments, equal_var=False).pvalue > 0.05)

    @property
    def verdict(self) -> str:
        best = self.best
        if not math.isfinite(best.median):
            return "Every setting diverged on at least half of its seeds."
        if math.isnan(best.variance):
            return f"The lowest loss is at {best.label}. With one seed the noise is unknown."
        close = [row.label for row in self.rows if row is not best and self.within_noise(row)]
        if close:
            return (
                f"The lowest median is at {best.label}, but its lead over {'; '.join(close)} is within "
                "the seeds' noise."
            )
        return f"The lowest median is at {best.label}" + ", by more than the seeds' noise" * (len(self.rows) > 1) + "."

    def as_dict(self) -> dict[str, Tree]:
        rows = [row._asdict() | {"median": row.median, "variance": row.variance} for row in self.rows]
        return without_nan({"rows": rows, "verdict": self.verdict})

    def __repr__(self) -> str:
        def cells(row: Row) -> list[str]:
            numbers = (f"{v:.5g}" if math.isfinite(v) else "-" for v in (row.median, row.variance))
            return [row.label, *numbers, f"{len(row.losses) - len(row.finite)} of {len(row.losses)}"]

        rows = table(["setting", "median", "variance", "diverged"], map(cells, self.rows))
        old = f"{self.stored} of these {sum(len(row.losses) for row in self.rows)} results are from an earlier call."
        return "\n".join([rows, self.verdict, *[old] * bool(self.stored)])


def sweep(
    run: Callable[..., float],
    grid: Mapping[str, Sequence[object]],
    seeds: int | Sequence[int] = 3,
    *,
    out: str | Path | None = None,
    overwrite: bool = False,
    shared: Mapping[str, object] | None = None,
) -> Sweep:
    """Compare settings over several seeds. The result prints as a table with a verdict.

    Args:
        run: `run(seed=..., **settings)` returns a loss. If it raises `Diverged` or returns NaN, it counts as diverged.
        grid: the values of each setting. Every combination is run.
        seeds: their number, or the seeds themselves.
        out: a folder that keeps each result. The same call resumes, and the grid and the seeds may grow. If `run` has
            been edited since, one member is run again, and another result is refused.
        overwrite: delete the stored results.
        shared: describes what all members have in common. A folder with another description is refused.
    """
    seeds = range(seeds) if isinstance(seeds, int) else seeds
    if "seed" in grid or any(isinstance(values, str) or not len(values) for values in grid.values()):
        raise InputError(f"the grid maps each setting but the seed to a list of values, got {dict(grid)}")
    require_range("the number of runs", math.prod(map(len, grid.values())) * len(seeds), 1, MAX_MEMBERS)
    folder = None if out is None else RunFolder(out)
    description = Description("sweep", {}, [], json.loads(json.dumps(dict(shared or {}))))
    rows = [Row(dict(zip(grid, values, strict=True)), []) for values in itertools.product(*grid.values())]
    members = {member_name(row.settings, seed): (row, seed) for row, seed in itertools.product(rows, seeds)}
    if folder:
        folder.check(description, overwrite)
    with folder.locked() if folder else nullcontext():
        results = {} if folder is None else _take_over(folder, description, overwrite, run, members)
        stored = len(members.keys() & results.keys())
        if stored:
            done = "Nothing was run: all results" if stored == len(members) else f"{stored} results"
            log.warning("%s are from an earlier call. To run afresh, use --overwrite (overwrite=True).", done)
        for row, seed in itertools.product(rows, seeds):
            if (name := member_name(row.settings, seed)) not in results:
                results[name] = without_nan(_run_member(run, row, seed))
                if folder:
                    folder.write(RESULTS, results)
            row.losses.append(math.nan if (loss := results[name]) is None else loss)
    return Sweep(rows, stored)


def _take_over(
    folder: RunFolder,
    description: Description,
    overwrite: bool,
    run: Callable[..., float],
    members: dict[str, tuple[Row, int]],
) -> dict[str, float | None]:
    """The stored results, if they are those of this function."""
    old, code = folder.check(description, overwrite), code_fingerprint(run)
    if overwrite:
        folder.clear()
    results = folder.read_json(RESULTS) if (folder.path / RESULTS).exists() else {}
    known = [name for name in members if results.get(name) is not None]
    if old and known and old.settings.get("code") != code:
        log.info("The function may have changed, so one member is run again.")
        if not math.isclose(again := _run_member(run, *members[known[0]]), results[known[0]], rel_tol=SAME_RESULT):
            raise folder.different(f"the result for {known[0]} was {results[known[0]]:.6g} and is now {again:.6g}")
    elif old and results and old.settings.get("code") != code:
        code = old.settings.get("code", "")  # the stored results are still to be checked
    folder.write_description(description._replace(settings={"code": code}))
    return results


def member_name(settings: Mapping[str, object], seed: int) -> str:
    """Readable, and safe as a folder's name."""
    text = ",".join(f"{name}={value}" for name, value in [*sorted(settings.items()), ("seed", seed)])
    safe = "".join(c if c.isalnum() or c in "=,.-_" else "_" for c in text)[:120]
    return safe if safe == text else f"{safe}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def _run_member(run: Callable[..., float], row: Row, seed: int) -> float:
    try:
        loss = float(run(seed=seed, **row.settings))
    except Diverged:
        loss = math.nan
    log.info("%s, seed %d: %s", row.label, seed, f"{loss:.5g}" if math.isfinite(loss) else "diverged")
    return loss
