"""Compiling a whole loop as one CPU kernel.

With one row of a narrow layer, a step takes less time than XLA's runtime needs to dispatch its dozen kernels. A
call marked `xla_cpu_small_call` is compiled as one function instead. XLA then accepts only what it emits itself:
matrix-vector products, but no matrix-matrix product.
"""

from collections.abc import Callable

import jax
from jax import Array, lax
from jax.custom_batching import custom_vmap

from rnn_jax.trees import Tree

# From jax 0.12 on, small loops run as fast without the marker.
WORTHWHILE = jax.__version_info__ < (0, 12)


def single_kernel_scan(step: Callable, carry: Tree, sequences: Tree, reverse: bool = False) -> tuple[Tree, Tree]:
    if jax.__version_info__ < (0, 11):
        from jax.experimental.scheduling_groups import xla_metadata_call
    else:
        from jax.experimental.xla_metadata import xla_metadata_call  # type: ignore[attr-defined,no-redef,unused-ignore]

    loop, shapes = jax.make_jaxpr(lambda: lax.scan(step, carry, sequences, reverse=reverse), return_shape=True)()

    def kernel(*inputs: Array) -> Tree:
        # XLA aborts on an input that the kernel never touches, so each one is also handed back.
        return jax.core.eval_jaxpr(loop.jaxpr, inputs), inputs

    outputs, _ = xla_metadata_call(kernel, xla_cpu_small_call="true", inlineable="false")(*loop.consts)
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def untransformed_on_cpu(special: Callable, general: Callable) -> Callable:
    """Two forms of one function: `special` runs on a CPU, and `general` elsewhere and under `vmap` or a derivative.

    Those would turn matrix-vector products into the products that a single kernel cannot hold.
    """

    @custom_vmap
    def batchable(*args: Tree) -> Tree:
        return lax.platform_dependent(*args, cpu=special, default=general)

    @batchable.def_vmap
    def _(size: int, batched: list, *args: Tree) -> tuple[Tree, Tree]:
        in_axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(batched))
        outputs = jax.vmap(general, in_axes, axis_size=size)(*args)
        return outputs, jax.tree.map(lambda _: True, outputs)

    function = jax.custom_jvp(lambda *args: batchable(*args))
    function.defjvp(lambda primals, tangents: jax.jvp(general, primals, tangents))
    return function
