"""A model of the next token."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rnn_jax import trees
from rnn_jax.backend import compiled
from rnn_jax.bptt.dropout import dropout, split_key
from rnn_jax.bptt.options import EpisodeOptions, SequenceOptions
from rnn_jax.bptt.protocols import Call, Layer, Result, Runnable
from rnn_jax.bptt.unroll import unroll
from rnn_jax.cells.arrays import along_rows, take_rows
from rnn_jax.errors import InputError, require_range
from rnn_jax.initializers import Constant, Gaussian, LabelPrior, Uniform
from rnn_jax.layers.bidirectional import reads_ahead
from rnn_jax.layers.stack import output_size, run_on_rows
from rnn_jax.losses import Loss, linear_cross_entropy
from rnn_jax.models.drawing import draw
from rnn_jax.trees import Flags, Tree, Values

MAX_SAMPLE_LENGTH = 10_000_000


@dataclass(frozen=True)
class LanguageModel:
    """An embedding, a recurrent layer and a readout.

    A batch has "inputs" and "targets" [time, batch], and maybe "mask".

    Args:
        vocabulary_size: the number of tokens.
        layer: a cell or a stack that reads forward.
        embedding_size: the width of a token's vector.
        dropout: the rate on the embeddings and before the readout.
        tied: share the embedding with the readout. The layer must then be as wide as the embedding.
    """

    vocabulary_size: int
    layer: Layer
    embedding_size: int = 64
    _: KW_ONLY
    dropout: float = 0.0
    tied: bool = False

    def __post_init__(self) -> None:
        require_range("embedding_size", self.embedding_size, 1)
        require_range("dropout", self.dropout, 0, 1)
        if reads_ahead(self.layer):
            raise InputError("a language model cannot have a bidirectional layer: it would read its own target")

    def init(self, key: Array, counts: Values | None = None) -> dict[str, Tree]:
        """Fresh parameters.

        Args:
            key: a JAX random key.
            counts: how often each token occurs, [vocabulary_size]. The untrained model then predicts their frequencies.
        """
        embedding_key, layer_key, readout_key = jax.random.split(key, 3)
        classes, dtype = self.vocabulary_size, jnp.result_type(float)
        layer = self.layer.init(layer_key, self.embedding_size)
        width = output_size(self.layer, layer, self.embedding_size)
        if self.tied and width != self.embedding_size:
            raise InputError(
                f"tied embeddings need the layer's width, {width}, as their size, got {self.embedding_size}"
            )
        readout = {"b": (Constant(0.0) if counts is None else LabelPrior(counts))(readout_key, (classes,), dtype)}
        if not self.tied:
            readout["w"] = Uniform()(readout_key, (classes, width), dtype)
        embedding = Gaussian(0.1 if self.tied else 0.5)(embedding_key, (classes, self.embedding_size), dtype)
        return {"embedding": embedding, "layer": layer, "readout": readout}

    def initial_state(self, batch_shape: tuple[int, ...] = ()) -> Tree:
        """The layer's.

        Args:
            batch_shape: the shape `*batch`, which may be `()`.
        """
        return self.layer.initial_state(batch_shape)

    def logits(
        self, params: Tree, tokens: Array, state: Tree = None, **options: Unpack[SequenceOptions]
    ) -> tuple[Tree, Array]:
        """The final state, and the next token's logits [time, *batch, vocabulary_size].

        Args:
            params: its parameters, as from `init`.
            tokens: ids [time, *batch].
            state: the state before step 0, each leaf [*batch, ...].
            **options: those of `unroll`.
        """
        state, hs = self.features(params, tokens, state, **options)
        logits = hs @ self._readout_matrix(params).T
        return state, logits + along_rows(params["readout"]["b"], logits)

    def loss(
        self, params: Tree, batch: Tree, state: Tree = None, key: Array | None = None, **options: Unpack[EpisodeOptions]
    ) -> Loss:
        """The mean cross-entropy in nats a token, with the state to carry on.

        Args:
            params: its parameters, as from `init`.
            batch: as the class describes it.
            state: the state before step 0, each leaf [*batch, ...].
            key: switches dropout on.
            **options: those of `unroll`.
        """
        mask = batch.get("mask")
        state, hs = self.features(params, batch["inputs"], state, key, mask=mask, **options)
        value = linear_cross_entropy(hs, self._readout_matrix(params), params["readout"]["b"], batch["targets"], mask)
        return Loss(value, state, batch["targets"].size if mask is None else mask.sum())

    def sample(
        self,
        params: Tree,
        key: Array,
        prompt: Array | np.ndarray | Sequence[int],
        length: int,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        banned: tuple[int, ...] = (),
    ) -> Array:
        """Ids [length, *batch] that continue a prompt.

        Args:
            params: its parameters, as from `init`.
            key: a JAX random key.
            prompt: ids [time, *batch].
            length: how many to draw.
            temperature: lower is safer, and 0 always takes the likeliest.
            top_k: draw among this many likeliest tokens.
            banned: ids that are never drawn.
        """
        require_range("length", length, 0, MAX_SAMPLE_LENGTH)
        require_range("temperature", temperature, 0)
        require_range("top_k", top_k, 1)
        require_range("the prompt's length", len(prompt), 1)
        return compiled(LanguageModel._sample, self, length, top_k, banned)(
            params, key, np.asarray(prompt), temperature
        )

    def _sample(
        self,
        length: int,
        top_k: int | None,
        banned: tuple[int, ...],
        params: Tree,
        key: Array,
        prompt: Array,
        heat: Array,
    ) -> Array:
        state, hs = self.features(params, prompt)
        bias = params["readout"]["b"].at[np.array(banned, int)].set(-jnp.inf)

        def step(state: Tree, uniform: Array) -> tuple[Tree, Array]:
            logits = state[1] @ self._readout_matrix(params).T
            token = draw(logits + along_rows(bias, logits), uniform[..., 0], heat, top_k)
            return self.layer.step(params["layer"], state[0], take_rows(params["embedding"], token)), token

        uniforms = jax.random.uniform(key, (length, *prompt.shape[1:], 1), hs.dtype)
        return unroll(_Sampler(step, (state, hs[-1])), None, uniforms)[1]

    def features(
        self,
        params: Tree,
        tokens: Array,
        state: Tree = None,
        key: Array | None = None,
        mask: Flags | None = None,
        **options: Unpack[EpisodeOptions],
    ) -> tuple[Tree, Array]:
        """The final state, and what the readout gets [time, *batch, width]: for a loss of your own.

        Args:
            params: its parameters, as from `init`.
            tokens: ids [time, *batch].
            state: the state before step 0, each leaf [*batch, ...].
            key: switches dropout on.
            mask: bool [time, *batch], False where a step does not count.
            **options: those of `unroll`.
        """
        embedding_key, layer_key, readout_key = split_key(key, 3)
        table = jnp.asarray(params["embedding"])
        layer: Runnable = _Embedded(self.layer)
        weights, xs = (table, params["layer"]), tokens
        if embedding_key is not None and self.dropout:
            rows = take_rows(table, trees.keep(trees.as_flags(mask), tokens))
            layer, weights, xs = self.layer, params["layer"], dropout(embedding_key, self.dropout, rows)
        state = self.initial_state(tokens.shape[1:]) if state is None else state  # it tells that these are ids
        state, hs = unroll(layer, weights, xs, state, mask=mask, key=layer_key, **options)
        return state, dropout(readout_key, self.dropout, hs)

    def _readout_matrix(self, params: Tree) -> Array:
        return params["embedding"] if self.tied else params["readout"]["w"]


@dataclass(frozen=True)
class _Embedded:
    """A layer that reads ids. Its parameters are (the table, the layer's); its state and keys are the layer's own."""

    layer: Layer

    def initial_state(self, batch_shape: tuple[int, ...]) -> Tree:
        return self.layer.initial_state(batch_shape)

    def run_sequence(self, params: Tree, xs: Array, call: Call) -> Result:
        return run_on_rows(self.layer, params[1], xs, call, params[0])


@dataclass(frozen=True, eq=False)
class _Sampler:
    """The cell that feeds a model its own tokens."""

    next_token: Callable[[Tree, Array], tuple[Tree, Array]]
    after_prompt: Tree

    def initial_state(self, batch_shape: tuple[int, ...]) -> Tree:
        return self.after_prompt

    def step(self, params: None, state: Tree, x: Array) -> tuple[Tree, Array]:
        return self.next_token(state, x)
