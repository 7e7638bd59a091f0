"""Recurrent networks that learn what a linear forecast misses."""

from dataclasses import KW_ONLY, dataclass
from typing import Unpack

import jax
import jax.numpy as jnp
from jax import Array

from rnn_jax.bptt.dropout import dropout
from rnn_jax.bptt.options import EpisodeOptions
from rnn_jax.bptt.protocols import Layer
from rnn_jax.bptt.unroll import unroll
from rnn_jax.losses import Loss
from rnn_jax.losses.basic import reduce_steps
from rnn_jax.trees import Tree

SPREAD_FLOOR = 0.1
HUBER = 0.2  # errors beyond this many units count by their size, not its square


@dataclass(frozen=True)
class Corrector:
    """Each of its `members` reads the window in segments, and corrects all segments ahead at once (Lin et al., 2023).

    A batch has, with time first: "inputs" [window, rows, 1 + others], a target's past and the other inputs; "ahead"
    [horizon, rows, 1 + known], the linear forecast and the inputs known in advance; and for the loss, "targets" and
    "mask" [horizon, rows], and the "unit" of an error [1, rows].
    """

    layer: Layer
    width: int  # of the layer's input, and of the decoder
    output_size: int  # the layer's
    window: int
    horizon: int
    segment: int  # rows to a step
    _: KW_ONLY
    others: int = 0
    known: int = 0
    members: int = 1
    dropout: float = 0.0

    def init(self, key: Array) -> dict[str, Tree]:
        """Each leaf has a first axis over the members. Untrained, they change nothing."""
        width, out = self.width, min(self.segment, self.horizon)
        fan_ins = {
            "read": 2 * self.segment + 3 + 2 * self.others,
            "state": self.output_size,
            "ahead": out * (2 + self.known),
        }

        def member(key: Array) -> dict[str, Tree]:
            layer_key, key = jax.random.split(key)
            drawn = jax.random.uniform(key, (sum(fan_ins.values()), width), minval=-1.7, maxval=1.7)
            parts = zip(fan_ins, jnp.split(drawn, [fan_ins["read"], fan_ins["read"] + self.output_size]), strict=True)
            shapes = {"bias": (width,), "places": (-(-self.horizon // out), width), "write": (width, out)}
            zeros = {name: jnp.zeros(shape) for name, shape in shapes.items()}
            return {name: w / len(w) ** 0.5 for name, w in parts} | zeros | {"layer": self.layer.init(layer_key, width)}

        return jax.lax.map(member, jax.random.split(key, self.members))

    def correct(self, params: Tree, batch: Tree, key: Array | None = None, **options: Unpack[EpisodeOptions]) -> Array:
        """One member's correction, [horizon, rows]. `options` go to `unroll`."""
        layer_key = None if key is None else jax.random.fold_in(key, 1)
        past, out = batch["inputs"][..., :1], min(self.segment, self.horizon)
        level, spread = past[-1:], jnp.sqrt(past.var(0, keepdims=True) + SPREAD_FLOOR**2)
        # A very regular series shows its news only in the changes from one segment to the next.
        changes = past - jnp.concatenate([past[: self.segment], past[: -self.segment]])
        unit = jnp.abs(changes).mean(0, keepdims=True) + 0.1 * spread
        own = _segments(jnp.concatenate([(past - level) / spread, changes / unit], -1), self.segment, True)
        others = _segments(batch["inputs"][..., 1:], self.segment, True)
        scale = jnp.broadcast_to(jnp.concatenate([level, jnp.log(spread), jnp.log(unit)], -1), (*own.shape[:2], 3))
        context = jnp.concatenate([scale, others.mean(2), others[:, :, -1]], -1)
        xs = jnp.concatenate(
            [jax.lax.collapse(own, 2), context * jax.lax.rsqrt(1 + context**2 / 9)], -1
        )  # tames outliers
        xs = jax.nn.relu(xs @ params["read"] + params["bias"][None, None])
        h = unroll(self.layer, params["layer"], xs, key=layer_key, **options)[1][-1]

        linear, known = batch["ahead"][..., :1], batch["ahead"][..., 1:]
        repeated = past[jnp.arange(self.horizon) % self.segment - self.segment]
        ahead = jnp.concatenate([(linear - level) / spread, (linear - repeated) / unit, known], -1)
        u = jax.lax.collapse(_segments(ahead, out, False), 2) @ params["ahead"] + params["places"][:, None]
        u = dropout(key, self.dropout, jax.nn.relu(u + (h @ params["state"])[None]))
        return unit[..., 0] * jax.lax.collapse((u @ params["write"]).mT, 0, 2)[: self.horizon]

    def member_loss(
        self, params: Tree, batch: Tree, key: Array | None = None, **options: Unpack[EpisodeOptions]
    ) -> Array:
        error = batch["ahead"][..., 0] + self.correct(params, batch, key, **options) - batch["targets"]
        return reduce_steps(jnp.sqrt((error / batch["unit"]) ** 2 + HUBER**2) - HUBER, batch["mask"], "mean", None)

    def loss(self, params: Tree, batch: Tree, key: Array | None = None, **options: Unpack[EpisodeOptions]) -> Loss:
        """The mean of the members' own losses."""
        each = jax.vmap(lambda own: self.member_loss(own, batch, key, **options))(params)
        return Loss(each.mean(), count=batch["mask"].sum())

    def predict(self, params: Tree, batch: Tree) -> Array:
        """The members' mean correction, [horizon, rows]."""
        return jax.vmap(self.correct, (0, None))(params, batch).mean(0)


def _segments(v: Array, size: int, pad_before: bool) -> Array:
    """From [time, rows, features] to [segments, rows, size, features]."""
    missing = -len(v) % size
    v = jnp.pad(v, [(missing * pad_before, missing * (not pad_before)), (0, 0), (0, 0)])
    return v.reshape(len(v) // size, size, *v.shape[1:]).swapaxes(1, 2)
