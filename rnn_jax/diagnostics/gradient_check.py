"""Manual, autodiff and finite differences, side by side."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rnn_jax import trees
from rnn_jax.bptt.options import UnrollOptions
from rnn_jax.bptt.protocols import Layer
from rnn_jax.bptt.unroll import unroll
from rnn_jax.trees import Tree
from rnn_jax.writing import table

STEP = 1e-6
MANUAL_TOLERANCE, DIFFERENCE_TOLERANCE, LOOP_TOLERANCE = 1e-9, 1e-5, 1e-4

Named = dict[str, np.ndarray]
Objective = Callable[[Tree, UnrollOptions], Array]  # of a point and `unroll`'s options


class Row(NamedTuple):
    name: str
    manual: complex  # the three derivatives at the sampled entry where they differ most; real for a real array
    autodiff: complex
    finite_difference: complex
    manual_error: float  # the largest |manual - autodiff| over all entries, relative to the largest entry
    difference_error: float  # the same for the finite differences, over the sampled entries
    loop_error: float  # the same for the loop that training runs, against autodiff in the same precision
    loop_tolerance: float

    @property
    def ok(self) -> bool:
        exact = self.manual_error <= MANUAL_TOLERANCE and self.difference_error <= DIFFERENCE_TOLERANCE
        return exact and self.loop_error <= self.loop_tolerance


@dataclass(frozen=True, repr=False)
class GradientCheck:
    """True when every row agrees. Prints as a table."""

    rows: list[Row]

    @property
    def ok(self) -> bool:
        return all(row.ok for row in self.rows)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        def cells(row: Row) -> list[str]:
            numbers = [f"{v:.6e}" for v in row[1:4]] + [f"{v:.1e}" for v in row[4:7]]
            return [row.name, *numbers, "ok" if row.ok else "WRONG"]

        header = ["", "manual", "autodiff", "finite diff.", "man. vs auto.", "vs finite", "as trained", ""]
        return table(header, map(cells, self.rows))


def check_gradients(
    cell: Layer,
    params: Tree,
    xs: Tree,
    loss: Callable[[Tree], Array] | None = None,
    *,
    samples: int = 8,
    **options: Unpack[UnrollOptions],
) -> GradientCheck:
    """Check the gradient of each parameter, and of the inputs. The result prints as a table, and is true if all agree.

    It is checked in float64 on the CPU, and then as training computes it: in the parameters' own precision, on the
    default device, by the native loop where that runs.

    Args:
        cell: any cell or layer.
        params: its parameters, as from `init`.
        xs: the inputs [time, *batch, features].
        loss: from the outputs to one number. By default a random projection of the outputs and the final state.
        samples: the entries of each array that finite differences probe. Truncation and rescaling are off for that,
            since they change the gradient but not the loss.
        **options: those of `unroll`.
    """

    def objective(point: Tree, options: UnrollOptions) -> Array:
        state, ys = unroll(cell, point["params"], point["xs"], **options)
        return _random_projection((state, ys)) if loss is None else loss(ys)

    point, options = jax.tree.map(_to_host, ({"params": params, "xs": xs}, options))
    with jax.default_matmul_precision("highest"):
        loop_errors = _errors_as_trained(objective, point, options)
        with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
            point, options = trees.cast_inexact(point, jnp.float64), options | {"product_dtype": None, "loop": "auto"}
            exact = options | {"truncate": None, "rescale": None}
            true = _by_both_methods(objective, exact)(point)
            altered = options.get("truncate") or options.get("rescale")
            asked = _by_both_methods(objective, options)(point) if altered else true
            value = jax.jit(lambda leaves: objective(jax.tree.unflatten(jax.tree.structure(point), leaves), exact))
            named, rows = trees.named_leaves(jax.device_get(point)), []
            for name, scale in _scales(true[1]).items():
                manual, autodiff = (g[name].reshape(-1) for g in true)
                entries = [np.abs(autodiff).argmax(), *np.random.default_rng(0).permutation(manual.size)[: samples - 1]]
                differences = np.array([_finite_difference(value, named, name, entry) for entry in entries])
                sampled = np.stack([manual.take(entries), autodiff.take(entries), differences])
                gaps = np.abs(sampled - differences).max(0)
                worst = int(gaps.argmax())
                shown = sampled[:, worst].tolist()
                errors = np.max([_gap(a, b, name) for a, b in (true, asked)]) / scale, gaps[worst] / scale
                rows.append(Row(name.removeprefix("params."), *shown, *map(float, (*errors, *loop_errors[name]))))
    return GradientCheck(rows)


def _errors_as_trained(objective: Objective, point: Tree, options: UnrollOptions) -> dict[str, tuple[float, float]]:
    """Each array's error and tolerance. A recurrence can amplify rounding, so a nudge measures how much."""
    rng, gradients = np.random.default_rng(0), _by_both_methods(objective, options)

    def nudged(v: np.ndarray) -> np.ndarray:
        return (v * (1 + STEP * rng.normal(size=np.shape(v)))).astype(jnp.result_type(v)) if trees.is_inexact(v) else v

    (manual, autodiff), (_, nearby) = gradients(point), gradients(jax.tree.map(nudged, point))
    dtypes = [options.get("product_dtype") or jnp.float32, *(g.dtype for g in autodiff.values())]
    least = max(LOOP_TOLERANCE, *(8 * float(jnp.finfo(dtype).eps) for dtype in dtypes))
    return {
        name: (_gap(manual, autodiff, name) / scale, least + 10 * _gap(nearby, autodiff, name) / scale)
        for name, scale in _scales(autodiff).items()
    }


def _by_both_methods(objective: Objective, options: UnrollOptions) -> Callable[[Tree], list[Named]]:
    """Manual first. Integer and empty arrays are left out."""
    both = [options | {"gradient": "manual"}, options | {"gradient": "autodiff", "loop": "auto"}]
    compiled = jax.jit(lambda point: [jax.grad(objective, allow_int=True)(point, chosen) for chosen in both])
    return lambda point: [
        {name: g for name, g in trees.named_leaves(result).items() if trees.is_inexact(g) and g.size}
        for result in jax.device_get(compiled(point))
    ]


def _scales(gradients: Named) -> dict[str, float]:
    """Each array's largest entry, and a little of the largest of all, for an array whose gradient is zero."""
    largest = {name: float(np.abs(g).max()) for name, g in gradients.items()}
    return {name: size + 1e-4 * max(largest.values()) + 1e-300 for name, size in largest.items()}


def _gap(a: Named, b: Named, name: str) -> float:
    return float(np.abs(a[name] - b[name]).max())


def _random_projection(tree: Tree) -> Array:
    rng = np.random.default_rng(0)
    return sum((jnp.vdot(v, rng.normal(size=v.shape)) for v in trees.real_parts(tree)), jnp.zeros(()))


def _to_host(leaf: Tree) -> Tree:
    is_plain_array = isinstance(leaf, jax.Array) and not trees.is_key(leaf)
    return np.asarray(leaf) if is_plain_array else leaf


def _finite_difference(value: Callable, named: Named, name: str, entry: np.integer) -> complex:
    """For z = x + iy, JAX's gradient is dL/dx - i dL/dy."""

    def shifted(step: complex) -> float:
        leaf = named[name].copy()
        leaf.flat[entry] += step
        return float(value(list((named | {name: leaf}).values())))

    directions = (1, 1j) if trees.is_complex(named[name]) else (1,)
    return sum((shifted(STEP * way) - shifted(-STEP * way)) / (2 * STEP * way) for way in directions)
