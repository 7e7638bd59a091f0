"""A model from one sequence of tokens to another, with attention."""

from dataclasses import dataclass
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax import Array

from rnn_jax import trees
from rnn_jax.bptt.dropout import split_key
from rnn_jax.bptt.options import MethodOptions
from rnn_jax.bptt.protocols import Layer
from rnn_jax.bptt.unroll import unroll
from rnn_jax.cells.protocols import Cell
from rnn_jax.errors import require_range
from rnn_jax.layers.attention import attend
from rnn_jax.layers.pointwise import Embedding, Linear
from rnn_jax.layers.stack import output_size
from rnn_jax.losses import Loss, cross_entropy
from rnn_jax.models.labelling import summary
from rnn_jax.trees import Flags, Tree


class Decoded(NamedTuple):
    tokens: Array  # [time, batch]
    logits: Array
    attention: Array  # [time, batch, source time]


@dataclass(frozen=True)
class EncoderDecoder:
    """A batch has "inputs" and "targets" [time, batch], and maybe "mask" and "target_mask".

    Its "teacher_forcing", 1 if absent, is the chance that a step reads the true previous token and not the model's own.
    Being data, it can follow any schedule without recompiling. The decoder's first input is the token 0.

    Args:
        encoder: any cell or layer.
        decoder: a cell or a stack that reads forward.
        source_size: the number of input tokens.
        target_size: the number of output tokens.
        embedding_size: the width of a token's vector.
    """

    encoder: Layer
    decoder: Cell
    source_size: int
    target_size: int
    embedding_size: int = 32

    def init(self, key: Array) -> dict[str, Tree]:
        """Fresh parameters.

        Args:
            key: a JAX random key.
        """
        keys, size = jax.random.split(key, 6), self.embedding_size
        encoder = self.encoder.init(keys[0], size)
        memory = output_size(self.encoder, encoder, size)
        decoder = self.decoder.init(keys[1], size + memory)
        width = output_size(self.decoder, decoder, size + memory)
        return {
            "encoder": encoder,
            "decoder": decoder,
            "source": Embedding(size).init(keys[2], self.source_size),
            "target": Embedding(size).init(keys[3], self.target_size),
            "keys": Linear(width).init(keys[4], memory),
            "readout": Linear(self.target_size).init(keys[5], width + memory),
        }

    def loss(self, params: Tree, batch: Tree, key: Array | None = None, **options: Unpack[MethodOptions]) -> Loss:
        """The mean cross-entropy, in nats a token.

        Args:
            params: its parameters, as from `init`.
            batch: as the class describes it.
            key: switches dropout and the teacher's coin on. Without it, every step reads the true previous token.
            **options: those of `unroll`.
        """
        targets, valid = batch["targets"], batch.get("target_mask")
        encoder_key, coin_key = split_key(key, 2)
        forced = jnp.ones(targets.shape, bool)
        if coin_key is not None and "teacher_forcing" in batch:
            forced = jax.random.bernoulli(coin_key, jnp.broadcast_to(batch["teacher_forcing"], targets.shape))
        steps = {"truth": trees.keep(valid, targets).astype(jnp.int32), "forced": forced}
        decoded = self._run(params, batch["inputs"], batch.get("mask"), steps, encoder_key, **options)
        return Loss(cross_entropy(decoded.logits, targets, valid), count=targets.size if valid is None else valid.sum())

    def decode(
        self,
        params: Tree,
        inputs: Array,
        length: int,
        mask: Flags | None = None,
        key: Array | None = None,
        temperature: float = 1.0,
    ) -> Decoded:
        """The `tokens` [length, batch], with their `logits` and the `attention` [length, batch, time].

        Args:
            params: its parameters, as from `init`.
            inputs: ids [time, batch].
            length: how many tokens to write in each row.
            mask: bool [time, batch], False for the inputs' padding.
            key: with one the tokens are drawn; without, the likeliest are taken.
            temperature: for drawing. Lower is safer.
        """
        require_range("length", length, 1)
        shape = (length, *inputs.shape[1:])
        steps = {"truth": jnp.zeros(shape, jnp.int32), "forced": jnp.zeros(shape, bool)}
        if key is not None:  # the largest of logits + Gumbel noise is a sample
            steps["noise"] = temperature * jax.random.gumbel(key, (*shape, self.target_size))
        return self._run(params, inputs, mask, steps, None)

    def _run(
        self,
        params: Tree,
        inputs: Array,
        mask: Flags | None,
        steps: Tree,
        key: Array | None,
        **options: Unpack[MethodOptions],
    ) -> Decoded:
        mask = jnp.ones(inputs.shape, bool) if mask is None else jnp.asarray(mask)
        xs = Embedding(self.embedding_size)(params["source"], trees.keep(mask, inputs))
        _, memory = unroll(self.encoder, params["encoder"], xs, mask=mask, key=key, **options)
        keys = Linear(params["keys"]["b"].size)(params["keys"], memory)
        # The memory goes in beside the parameters, which is how it gets its gradient.
        weights = {name: params[name] for name in ("decoder", "target", "readout")} | {"memory": (keys, memory, mask)}
        cell = _DecoderStep(self, memory.shape[-1])
        state = cell.initial_state(inputs.shape[1:]) | {"context": summary(self.encoder, memory, mask)}
        return unroll(cell, weights, steps, state, **options)[1]


@dataclass(frozen=True)
class _DecoderStep:
    """Reads the previous token and context, attends, and chooses the next token."""

    model: EncoderDecoder
    memory_size: int

    def initial_state(self, batch_shape: tuple[int, ...]) -> Tree:
        return {
            "decoder": self.model.decoder.initial_state(batch_shape),
            "context": jnp.zeros((*batch_shape, self.memory_size)),
            "token": jnp.zeros(batch_shape, jnp.int32),
        }

    def step(self, params: Tree, state: Tree, x: Tree) -> tuple[Tree, Decoded]:
        model = self.model
        previous = Embedding(model.embedding_size)(params["target"], state["token"])
        decoder, h = model.decoder.step(
            params["decoder"], state["decoder"], jnp.concatenate([previous, state["context"]], -1)
        )
        context, weights = attend(h, *params["memory"])
        logits = Linear(model.target_size)(params["readout"], jnp.concatenate([h, context], -1))
        own = jnp.argmax(logits + x.get("noise", 0), -1).astype(jnp.int32)
        state = {"decoder": decoder, "context": context, "token": jnp.where(x["forced"], x["truth"], own)}
        return state, Decoded(own, logits, jnp.moveaxis(weights, 0, -1))
