"""Lyapunov exponents, by carrying an orthonormal frame along the trajectory (the method of Benettin and others)."""

import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.scipy.linalg import solve_triangular

from rnn_jax import trees
from rnn_jax.backend import compiled
from rnn_jax.bptt.protocols import Layer, is_record
from rnn_jax.bptt.unroll import run
from rnn_jax.cells.protocols import Stepping
from rnn_jax.diagnostics.state_vectors import MAX_SIZE, as_vectors, check_dynamical, jacobian_times, step_map
from rnn_jax.trees import Flags, Tree


def lyapunov_spectrum(
    cell: Layer,
    params: Tree,
    xs: Tree,
    count: int | None = None,
    *,
    state: Tree = None,
    mask: Flags | None = None,
    reset: Flags | None = None,
    warmup: int | None = None,
) -> Array:
    """The rates at which small changes to the state grow: [*batch, count], in nats a step, largest first.

        Q_t R_t = J_t Q_(t-1),    lambda_i = mean over t of log R_t[i, i]

    where J_t is step t's Jacobian with respect to the state, and Q has `count` orthonormal columns. It can be jitted,
    mapped and differentiated. A step that wipes a direction out, as an idle ReLU does, counts as shrinking it by the
    dtype's epsilon (-16 nats in float32), so that the exponents and their gradients stay finite.

    Args:
        cell: a cell or a stack. A stack's state is that of all its layers.
        params: its parameters.
        xs: the inputs that drive it, [time, *batch, features].
        count: how many of the largest exponents. By default one for each real number in a row's state.
        state: the state before step 0; by default `cell.initial_state`.
        mask: bool [time, *batch]. A False step does not count. A row with no step to count gives NaN.
        reset: bool [time, *batch]. True restarts the state before that step; the frame goes on.
        warmup: valid steps that are left out while the state and the frame settle. By default a tenth of each row's.
    """
    check_dynamical(cell)
    for name, value, least in (("count", count, 1), ("warmup", warmup, 0)):
        if value is not None and (not isinstance(value, numbers.Integral) or value < least):
            raise ValueError(f"{name} must be None or a whole number, at least {least}, got {value!r}")
    flags = (jnp.asarray(v) if isinstance(v, list | tuple) else v for v in (mask, reset))
    return compiled(_spectrum, cell, count, warmup)(params, *trees.snapshot((xs, state, *flags)))


def _spectrum(
    cell: Layer,
    count: int | None,
    warmup: int | None,
    params: Tree,
    xs: Tree,
    state: Tree,
    mask: Array | None,
    reset: Array | None,
) -> Array:
    dtype = trees.real_dtype(jnp.float32, *(trees.inexact_leaves(params) or trees.inexact_leaves((xs, state))))
    params, xs, state = trees.cast_inexact((params, xs, state), dtype)
    with jax.default_matmul_precision("highest"):
        records = run(cell, params, xs, state=state, mask=mask, reset=reset, record=True).records
        entering = jax.tree.map(lambda record: record.entering, records, is_leaf=is_record)
        leading = (len(jax.tree.leaves(xs)[0]), *jax.tree.leaves(records, is_leaf=is_record)[0].batch_shape)
    return spectrum_along(cell, params, xs, entering, mask, leading, count, warmup)


def spectrum_along(
    cell: Stepping,
    params: Tree,
    xs: Tree,
    entering: Tree,
    mask: Array | None,
    leading: tuple,
    count: int | None,
    warmup: int | None,
) -> Array:
    """Along a trajectory that has been run: `entering` is the state that each step read."""
    with jax.default_matmul_precision("highest"):
        vectors = as_vectors(entering, leading)
        size = vectors.shape[-1]
        count = count or size
        if count > min(size, MAX_SIZE):
            raise ValueError(f"count can be at most {min(size, MAX_SIZE):,} for a state of {size:,}, got {count:,}")
        if (warmup or 0) >= leading[0]:
            raise ValueError(f"xs has {leading[0]} steps, which leaves none after a warmup of {warmup or 0}")
        valid = jnp.ones(leading, bool) if mask is None else mask

        def advance(frame: Array, step: Tree) -> tuple[Array, Array]:
            s, like, x, counts = step
            stretched = trees.select(counts, jacobian_times(step_map(cell, params, x, like), s, frame), frame)
            return _orthonormalise(stretched)

        # A random frame, since one along the axes can lie in an invariant subspace and miss the largest exponents.
        frame = np.linalg.qr(np.random.default_rng(0).normal(size=(size, count)))[0].astype(vectors.dtype)
        frames = jnp.broadcast_to(frame, (*leading[1:], size, count))
        _, logs = lax.scan(advance, frames, (vectors, entering, trees.keep(mask, xs), valid))
    clock = jnp.cumsum(valid, 0)
    counted = valid & (clock > (clock[-1:] // 10 if warmup is None else warmup))
    steps = counted.sum(0)[..., None]
    means = trees.keep(counted, logs).sum(0) / jnp.maximum(steps, 1).astype(logs.dtype)
    return jnp.where(steps > 0, -jnp.sort(-means), jnp.nan)


@jax.custom_jvp
def _orthonormalise(m: Array) -> tuple[Array, Array]:
    """For M = QR, [*batch, n, k]: Q and log diag(R)."""
    return _factors(m)[:2]


@_orthonormalise.defjvp
def _orthonormalise_derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Tree, Tree]:
    """With C = Q^T dM R^-1, and L its part below the diagonal:

    d log diag(R) = diag(C),    dQ = dM R^-1 + Q (L - L^T - C)
    """
    q, logs, r_inverse = _factors(*primals)
    moved = tangents[0] @ r_inverse
    c = q.mT @ moved
    lower = jnp.tril(c, -1)
    return (q, logs), (moved + q @ (lower - lower.mT - c), jnp.diagonal(c, 0, -2, -1))


def _factors(m: Array) -> tuple[Array, Array, Array]:
    """Q, log diag(R) and R^-1, whose column is zero for a direction that is lost."""

    @sequential_vmap  # for the reason given in `Orthogonal`
    def factorise(m: Array) -> tuple[Array, Array, Array]:
        q, r = jnp.linalg.qr(m)
        lengths, floor = jnp.abs(jnp.diagonal(r)), jnp.finfo(m.dtype).eps * jnp.maximum(jnp.abs(m).max(), 1)
        kept, identity = (lengths > floor)[None], jnp.eye(len(r), dtype=m.dtype)
        r_inverse = solve_triangular(jnp.where(kept & kept.T, r, identity), identity)
        return q, jnp.log(jnp.maximum(lengths, floor)), jnp.where(kept, r_inverse, 0)

    return jnp.vectorize(factorise, signature="(n,k)->(n,k),(k),(k,k)")(m)
