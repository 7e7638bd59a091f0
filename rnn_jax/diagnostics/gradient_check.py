"""Manual, autodiff and finite differences, side by side."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rnn_jax import trees
from rnn_jax.bptt.protocols import Layer
from rnn_jax.bptt.unroll import unroll
from rnn_jax.trees import Tree

STEP = 1e-6
MANUAL_TOLERANCE, DIFFERENCE_TOLERANCE = 1e-9, 1e-5


class Row(NamedTuple):
    name: str
    manual: float  # the three derivatives at the sampled entry where they differ most
    autodiff: float
    finite_difference: float
    manual_error: float  # the largest |manual - autodiff| over all entries, relative to the largest entry
    difference_error: float  # the same for the finite differences, over the sampled entries

    @property
    def ok(self) -> bool:
        return self.manual_error <= MANUAL_TOLERANCE and self.difference_error <= DIFFERENCE_TOLERANCE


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
        width = max(len(row.name) for row in self.rows)
        heads = ("manual", "autodiff", "finite diff.", "man. vs auto.", "vs finite")
        lines = [" " * width + "".join(f"{head:>15}" for head in heads)]
        for row in self.rows:
            cells = [f"{v:15.6e}" for v in row[1:4]] + [f"{v:15.1e}" for v in row[4:]]
            lines.append(f"{row.name:{width}}{''.join(cells)}  {'ok' if row.ok else 'WRONG'}")
        return "\n".join(lines)


def check_gradients(
    cell: Layer,
    params: Tree,
    xs: Tree,
    loss: Callable[[Tree], Array] | None = None,
    *,
    samples: int = 8,
    **options: Any,
) -> GradientCheck:
    """Check the gradient of `loss(ys)` for each parameter, and for the inputs, in float64 on the CPU.

    The default loss is a random projection of the outputs and the final state. Finite differences probe `samples`
    entries of each array, with truncation and rescaling off, since those change the gradient but not the loss.
    """
    params, xs, options = jax.tree.map(_to_host, (params, xs, options))
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]), jax.default_matmul_precision("highest"):
        point = trees.cast_floats({"params": params, "xs": xs}, jnp.float64)
        exact = options | {"truncate": None, "rescale": None, "product_dtype": None}

        def objective(point: Tree, options: dict[str, Any]) -> Array:
            state, ys = unroll(cell, point["params"], point["xs"], **options)
            if loss is not None:
                return loss(ys)
            rng = np.random.default_rng(0)
            return sum((jnp.vdot(v, rng.normal(size=v.shape)) for v in trees.float_leaves((state, ys))), jnp.zeros(()))

        def gradients(options: dict[str, Any]) -> list[dict[str, np.ndarray]]:
            both = [options | {"gradient": method, "product_dtype": None} for method in ("manual", "autodiff")]
            results = jax.jit(lambda p: [jax.grad(objective, allow_int=True)(p, o) for o in both])(point)
            return [trees.named_leaves(jax.device_get(result)) for result in results]

        true = gradients(exact)
        asked = gradients(options) if options.get("truncate") or options.get("rescale") else true
        value = jax.jit(lambda leaves: objective(jax.tree.unflatten(jax.tree.structure(point), leaves), exact))
        named = trees.named_leaves(jax.device_get(point))
        floor = 1e-4 * max(np.abs(g).max(initial=0) for g in trees.float_leaves(true[1])) + 1e-300
        rows = []
        for name, leaf in named.items():
            if not (trees.is_float(leaf) and leaf.size):
                continue
            manual, autodiff = (g[name].reshape(-1) for g in true)
            entries = [np.abs(autodiff).argmax(), *np.random.default_rng(0).permutation(leaf.size)[: samples - 1]]
            differences = np.array([_central_difference(value, named, name, entry) for entry in entries])
            gaps = np.maximum(np.abs(manual[entries] - differences), np.abs(autodiff[entries] - differences))
            worst, scale = gaps.argmax(), np.abs(autodiff).max() + floor
            manual_gap = np.max([np.abs(a[name] - b[name]).max() for a, b in (true, asked)])
            shown = manual[entries[worst]], autodiff[entries[worst]], differences[worst]
            rows.append(
                Row(name.removeprefix("params."), *map(float, (*shown, manual_gap / scale, gaps[worst] / scale)))
            )
    return GradientCheck(rows)


def _to_host(leaf: Any) -> Any:
    is_plain_array = isinstance(leaf, jax.Array) and not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(leaf) if is_plain_array else leaf


def _central_difference(value: Callable, named: dict[str, np.ndarray], name: str, entry: Any) -> float:
    def shifted(step: float) -> float:
        leaf = named[name].copy()
        leaf.flat[entry] += step
        return float(value(list((named | {name: leaf}).values())))

    return (shifted(STEP) - shifted(-STEP)) / (2 * STEP)
