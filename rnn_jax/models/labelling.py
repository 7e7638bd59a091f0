"""Models that label a whole sequence, or each of its steps. For tokens, begin the layer with an `Embedding`."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal, Unpack

import jax
import jax.numpy as jnp
from jax import Array

from rnn_jax import trees
from rnn_jax.bptt.dropout import dropout, split_key
from rnn_jax.bptt.options import EpisodeOptions
from rnn_jax.bptt.protocols import Layer
from rnn_jax.bptt.unroll import unroll
from rnn_jax.cells.causal_conv import CausalConv
from rnn_jax.errors import require_range
from rnn_jax.layers.attention import attend
from rnn_jax.layers.bidirectional import Bidirectional
from rnn_jax.layers.pointwise import Linear, Pointwise
from rnn_jax.layers.stack import Stack, output_size
from rnn_jax.losses import Loss, cross_entropy
from rnn_jax.trees import Flags, Tree


@dataclass(frozen=True)
class Tagger:
    """A label for each step. A batch has "inputs" and "targets" [time, batch], and maybe "mask".

    Args:
        layer: any cell or layer. For tokens, begin it with an `Embedding`.
        classes: the number of labels.
        dropout: the rate before the readout.
    """

    layer: Layer
    classes: int
    _: KW_ONLY
    dropout: float = 0.0

    def __post_init__(self) -> None:
        require_range("classes", self.classes, 2)
        require_range("dropout", self.dropout, 0, 1)

    def init(self, key: Array, input_size: int) -> dict[str, Tree]:
        """Fresh parameters.

        Args:
            key: a JAX random key.
            input_size: the width of the input, or the number of ids.
        """
        layer_key, readout_key = jax.random.split(key)
        layer = self.layer.init(layer_key, input_size)
        return {
            "layer": layer,
            "readout": Linear(self.classes).init(readout_key, output_size(self.layer, layer, input_size)),
        }

    def logits(
        self,
        params: Tree,
        inputs: Tree,
        mask: Flags | None = None,
        key: Array | None = None,
        **options: Unpack[EpisodeOptions],
    ) -> Array:
        """[time, batch, classes]; for a `Classifier`, [batch, classes].

        Args:
            params: its parameters, as from `init`.
            inputs: [time, batch, features], or ids [time, batch].
            mask: bool [time, *batch], False where a step does not count.
            key: switches dropout on.
            **options: those of `unroll`.
        """
        layer_key, readout_key = split_key(key, 2)
        _, ys = unroll(self.layer, params["layer"], inputs, mask=mask, key=layer_key, **options)
        return Linear(self.classes)(params["readout"], dropout(readout_key, self.dropout, self._pool(params, ys, mask)))

    def loss(self, params: Tree, batch: Tree, key: Array | None = None, **options: Unpack[EpisodeOptions]) -> Loss:
        """The mean cross-entropy, in nats a label.

        Args:
            params: its parameters, as from `init`.
            batch: as the class describes it.
            key: switches dropout on.
            **options: those of `unroll`.
        """
        logits, counted = self.logits(params, batch["inputs"], batch.get("mask"), key, **options), self._counted(batch)
        return Loss(cross_entropy(logits, batch["targets"], counted), count=counted.sum())

    def accuracy(self, params: Tree, batch: Tree) -> Loss:
        """The share of right labels, in the form that `rnn.evaluate` averages.

        Args:
            params: its parameters, as from `init`.
            batch: as the class describes it.
        """
        right = self.logits(params, batch["inputs"], batch.get("mask")).argmax(-1) == batch["targets"]
        counted = self._counted(batch)
        return Loss((right & counted).sum() / jnp.maximum(counted.sum(), 1), count=counted.sum())

    def _pool(self, params: Tree, ys: Array, mask: Flags | None) -> Array:
        return ys

    def _counted(self, batch: Tree) -> Array:
        return batch["mask"] if "mask" in batch else jnp.ones(batch["targets"].shape, bool)


@dataclass(frozen=True)
class Classifier(Tagger):
    """One label for each sequence: "targets" is [batch]. Rows without a valid step do not count.

    Args:
        pooling: how the steps' outputs become one: `"last"`, `"mean"` or `"attention"`.
    """

    pooling: Literal["last", "mean", "attention"] = "last"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pooling not in ("last", "mean", "attention"):
            raise ValueError(f'pooling must be "last", "mean" or "attention", got {self.pooling!r}')
        if self.pooling == "last" and _blends_the_directions(self.layer):
            raise ValueError(
                'pooling="last" would read a backward half that has seen one step, since the layers after the last '
                'Bidirectional blend the halves and remember nothing: drop them, or use pooling="mean" or "attention"'
            )

    def init(self, key: Array, input_size: int) -> dict[str, Tree]:
        params = super().init(key, input_size)
        return params | ({"query": jnp.zeros_like(params["readout"]["w"][:, 0])} if self.pooling == "attention" else {})

    def _pool(self, params: Tree, ys: Array, mask: Flags | None) -> Array:
        valid = jnp.ones(ys.shape[:-1], bool) if mask is None else jnp.asarray(mask)
        if self.pooling == "attention":
            return attend(jnp.broadcast_to(params["query"], ys.shape[1:]) * ys.shape[-1] ** 0.5, ys, ys, valid)[0]
        if self.pooling == "mean":
            return trees.keep(valid, ys).sum(0) / jnp.maximum(valid.sum(0), 1).astype(ys.dtype)[..., None]
        return summary(self.layer, ys, valid)

    def _counted(self, batch: Tree) -> Array:
        return batch["mask"].any(0) if "mask" in batch else super()._counted(batch)


def _members(layer: Layer) -> list[Layer]:
    return [inner for member in layer.layers for inner in _members(member)] if isinstance(layer, Stack) else [layer]


def _blends_the_directions(layer: Layer) -> bool:
    members = _members(layer)
    remembering = [member for member in members if not isinstance(member, Pointwise | CausalConv)]
    return (
        bool(remembering) and isinstance(remembering[-1], Bidirectional) and not isinstance(members[-1], Bidirectional)
    )


def summary(layer: Layer, ys: Array, valid: Array) -> Array:
    """Each row's output once the layer has read it all. A backward half has read it all at the first valid step."""
    first, last = (trees.keep(trees.outermost(valid, end), ys).sum(0) for end in (False, True))
    half = ys.shape[-1] // 2
    return (
        jnp.concatenate([last[..., :half], first[..., half:]], -1)
        if isinstance(_members(layer)[-1], Bidirectional)
        else last
    )
