"""A model of a series' next steps."""

from dataclasses import KW_ONLY, dataclass
from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rnn_jax.bptt.dropout import dropout, split_key
from rnn_jax.bptt.options import EpisodeOptions
from rnn_jax.bptt.protocols import Layer
from rnn_jax.bptt.unroll import unroll
from rnn_jax.errors import require_range
from rnn_jax.initializers import Constant
from rnn_jax.layers.pointwise import Linear
from rnn_jax.layers.stack import output_size
from rnn_jax.losses import Loss, mse
from rnn_jax.trees import Tree

MAX_STEPS = 48  # a longer window is read several rows to a step
REFITS = 30
SPREAD_FLOOR = 0.1


@dataclass(frozen=True)
class Forecaster:
    """From "inputs" [window, batch, features] to "targets" [horizon, batch, targets]; "mask" hides missing targets.

    The inputs are standardised, and their first features are the targets' own past. Each window is centred and scaled
    by that past, so a trend may leave the range seen in training. The forecast is a linear map of each target's past,
    plus a correction that the recurrent layer draws from all the inputs.

    Args:
        layer: any cell or layer.
        window: the rows that it reads.
        horizon: the rows that it forecasts.
        targets: how many of the first features it forecasts.
        dropout: the rate before the head.
    """

    layer: Layer
    window: int
    horizon: int
    targets: int = 1
    _: KW_ONLY
    dropout: float = 0.0

    def __post_init__(self) -> None:
        for name in ("window", "horizon", "targets"):
            require_range(name, getattr(self, name), 1)

    @property
    def rows_per_step(self) -> int:
        return -(-self.window // MAX_STEPS)

    @property
    def _head(self) -> Linear:
        return Linear(self.horizon * self.targets, weight_init=Constant(0.0))

    def init(self, key: Array, features: int) -> dict[str, Tree]:
        """The untrained model repeats the last value.

        Args:
            key: a JAX random key.
            features: the width of the inputs.
        """
        width = self.rows_per_step * (features + self.targets)
        layer = self.layer.init(key, width)
        linear = jnp.zeros((self.window, self.horizon)).at[-1].set(1)
        return {"layer": layer, "head": self._head.init(key, output_size(self.layer, layer, width)), "linear": linear}

    def fit_linear(self, params: Tree, batch: Tree) -> Tree:
        """Start the linear map at its least-squares solution on a large batch. The layer learns what is left.

        Args:
            params: its parameters, as from `init`.
            batch: with "inputs", "targets" and "mask", as the class describes them.
        """
        past = np.asarray(batch["inputs"][..., : self.targets], np.float64)
        level = past.mean(0)
        # Fitted as a change to repeating the last value, which is what the ridge then pulls towards.
        known = np.broadcast_to(batch["mask"], batch["targets"].shape).reshape(self.horizon, -1)
        change = np.where(known, (batch["targets"] - past[-1]).reshape(known.shape), 0)
        x = (past - level).reshape(self.window, -1) * known.any(0)
        gram = x @ x.T
        ridge = np.trace(gram) / x.shape[1] * 0.1 + 1e-9
        solver = np.linalg.solve(gram + ridge * np.eye(self.window), x)
        linear = solver @ change.T
        for _ in range(0 if known.all() else REFITS):  # a missing target that equals the fit pulls it nowhere
            linear = solver @ np.where(known, change, linear.T @ x).T
        linear[-1] += 1
        return params | {"linear": linear.astype(params["linear"].dtype)}

    def predict(
        self, params: Tree, inputs: Array, key: Array | None = None, **options: Unpack[EpisodeOptions]
    ) -> Array:
        """The forecast, [horizon, batch, targets].

        Args:
            params: its parameters, as from `init`.
            inputs: [window, batch, features].
            key: switches dropout on.
            **options: those of `unroll`.
        """
        if inputs.ndim != 3 or len(inputs) != self.window:
            raise ValueError(f"expected inputs [{self.window}, batch, features], got shape {inputs.shape}")
        layer_key, head_key = split_key(key, 2)
        past = inputs[..., : self.targets]
        level = past.mean(0, keepdims=True)
        spread = jnp.sqrt(past.var(0, keepdims=True) + SPREAD_FLOOR**2)
        rows = jnp.concatenate([(past - level) / spread, jnp.arcsinh(inputs)], -1)  # arcsinh tames outliers
        rows = jnp.pad(rows, [(-self.window % self.rows_per_step, 0), (0, 0), (0, 0)], mode="edge")
        steps = rows.reshape(-1, self.rows_per_step, *rows.shape[1:]).swapaxes(1, 2)
        _, hs = unroll(self.layer, params["layer"], jax.lax.collapse(steps, 2), key=layer_key, **options)
        correction = self._head(params["head"], dropout(head_key, self.dropout, hs[-1]))
        correction = correction.reshape(-1, self.horizon, self.targets).swapaxes(0, 1)
        # Its many weights all move by the learning rate at once, so the fitted map is left as it is.
        linear = jnp.einsum("wbk,wh->hbk", past - level, jax.lax.stop_gradient(params["linear"]))
        return level + linear + spread * correction

    def loss(self, params: Tree, batch: Tree, key: Array | None = None, **options: Unpack[EpisodeOptions]) -> Loss:
        """The mean squared error.

        Args:
            params: its parameters, as from `init`.
            batch: as the class describes it.
            key: switches dropout on.
            **options: those of `unroll`.
        """
        mask = batch.get("mask")
        value = mse(self.predict(params, batch["inputs"], key, **options), batch["targets"], mask)
        return Loss(value, count=None if mask is None else mask.sum())
