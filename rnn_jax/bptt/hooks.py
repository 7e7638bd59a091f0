"""What may happen to the state's gradient between two steps: rescaling, and measuring."""

import functools
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp

from rnn_jax import trees
from rnn_jax.errors import require_range
from rnn_jax.trees import Tree


@dataclass(frozen=True)
class Rescale:
    """At every step, rescale each row's state gradient. The result is no longer the true gradient.

    Args:
        mode: `"clip"` shortens a gradient that is longer than `norm`. `"normalize"` gives each that length.
        norm: an L2 norm, over all of a row's state.
    """

    mode: Literal["clip", "normalize"]
    norm: float = 1.0

    def __post_init__(self) -> None:
        if self.mode not in ("clip", "normalize"):
            raise ValueError(f'mode must be "clip" or "normalize", got {self.mode!r}')
        require_range("the norm to rescale to", self.norm, 0, above=True)

    def __call__(self, d_state: Tree, batch_shape: tuple[int, ...]) -> Tree:
        """Internal. The rescaled gradient."""
        size = trees.norm(d_state, batch_shape)
        changed = size > (self.norm if self.mode == "clip" else 0)
        divisor = jnp.where(changed, size / self.norm, 1)
        return jax.tree.map(lambda d: d / trees.align(divisor, d) if trees.is_inexact(d) else d, d_state)


def between_steps(
    rescale: Rescale | None, batch_shape: tuple[int, ...], d_state: Tree, probe: Tree
) -> tuple[Tree, Tree]:
    """The gradient that flows on and, if a probe asks, its norm for each field and row before any rescaling."""
    norms = None
    if probe is not None:
        norms = jax.tree.map(lambda d, p: trees.norm(d, batch_shape).astype(p.dtype), d_state, probe)
    return d_state if rescale is None else rescale(d_state, batch_shape), norms


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def tap(rescale: Rescale | None, batch_shape: tuple[int, ...], state: Tree, probe: Tree) -> Tree:
    """The identity, with `between_steps` as its backward pass: how the autodiff path gets the same hooks."""
    return state


tap.defvjp(
    lambda rescale, batch_shape, state, probe: (state, probe),
    lambda rescale, batch_shape, probe, d_state: between_steps(rescale, batch_shape, d_state, probe),
)
