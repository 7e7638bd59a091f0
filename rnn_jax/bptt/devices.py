"""Running one cell's scan with its batch split over devices."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec as P

from rnn_jax.bptt.protocols import Timeline
from rnn_jax.bptt.sequence import Rows, Steps
from rnn_jax.trees import Tree, varying_alike

BATCH_AXIS = "batch"

LocalScan = Callable[[tuple[int, ...], Tree, Rows, Steps], tuple[Tree, Tree]]  # takes its share's batch shape first


def batch_mesh(devices: list[jax.Device]) -> Mesh:
    """Under `jax.set_mesh` with this mesh, the engine splits every batch over the devices."""
    return Mesh(np.array(devices), (BATCH_AXIS,), axis_types=(AxisType.Auto,))


def scan_on_devices(
    scan: LocalScan, batch_shape: tuple[int, ...], params: Tree, rows: Rows, steps: Steps, *, independent_rows: bool
) -> tuple[Tree, Tree]:
    """Run `scan` whole, or on each device's rows. Only a cell known to treat rows apart is given a part of them."""

    def local(params: Tree, rows: Rows, steps: Steps) -> tuple[Tree, Tree]:
        shape = jax.tree.leaves(steps.xs)[0].shape[1 : 1 + len(batch_shape)]
        return scan(shape, *varying_alike((params, rows, steps)))

    sharding = jax.typeof(jax.tree.leaves(steps.xs)[0]).sharding
    if sharding.mesh.explicit_axes and batch_shape:
        return _on_explicit_mesh(local, sharding.mesh, sharding.spec[1 : 1 + len(batch_shape)], params, rows, steps)
    mesh = jax.sharding.get_abstract_mesh()
    if not (batch_shape and mesh.auto_axes == (BATCH_AXIS,) == mesh.axis_names and mesh.size > 1):
        return local(params, rows, steps)
    if not independent_rows:
        xs = lax.with_sharding_constraint(steps.xs, NamedSharding(mesh, P(None, BATCH_AXIS)))
        return local(params, rows, steps._replace(xs=xs))
    batch = batch_shape[0]
    extra = -batch % mesh.shape[BATCH_AXIS]
    rows, steps = _pad(rows, 0, extra), _pad(steps, 1, extra)
    specs = (P(), P(BATCH_AXIS), _step_specs(P(None, BATCH_AXIS)))
    outputs = (P(BATCH_AXIS), P(None, BATCH_AXIS))
    state, ys = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=outputs)(params, rows, steps)
    return jax.tree.map(lambda v: v[:batch], state), jax.tree.map(lambda v: v[:, :batch], ys)


def _step_specs(spec: P) -> Steps:
    flags: Tree = (spec, spec, P())
    return Steps(spec, Timeline(*flags), spec)


def _on_explicit_mesh(local: Callable, mesh: AbstractMesh, batch_spec: tuple, *args: Tree) -> tuple[Tree, Tree]:
    """Give the state and the outputs the inputs' batch sharding, and leave the rest to the compiler."""
    outputs = (NamedSharding(mesh, P(*batch_spec)), NamedSharding(mesh, P(None, *batch_spec)))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(local, out_sharding=outputs)(*args)


def _pad(tree: Tree, axis: int, extra: int) -> Tree:
    def pad(v: Array) -> Array:
        return jnp.pad(v, [(0, extra * (k == axis)) for k in range(v.ndim)])

    return jax.tree.map(pad, tree) if extra else tree
