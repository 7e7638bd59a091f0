"""A model of the next token."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NoReturn, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rnn_jax import trees
from rnn_jax.backend import compiled
from rnn_jax.bptt.dropout import dropout, split_key
from rnn_jax.bptt.protocols import Call, Layer, Result
from rnn_jax.bptt.unroll import unroll
from rnn_jax.cells.arrays import along_rows, take_rows
from rnn_jax.errors import InputError, require_range
from rnn_jax.initializers import Constant, Gaussian, LabelPrior, Uniform
from rnn_jax.layers.bidirectional import reads_ahead
from rnn_jax.layers.stack import output_size, run_on_rows
from rnn_jax.losses import Loss, linear_cross_entropy
from rnn_jax.models.drawing import draw
from rnn_jax.trees import Tree

MAX_SAMPLE_LENGTH = 10_000_000


@dataclass(frozen=True)
class LanguageModel:
    """An embedding, a recurrent layer and a readout.

    A batch has "inputs" and "targets" [time, batch], and maybe "mask".
    `dropout` acts on the embeddings and before the readout. `tied` shares the embedding with the readout.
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

    def init(self, key: Array, counts: Any = None) -> dict[str, Tree]:
        """With the tokens' `counts`, the untrained model predicts their frequencies."""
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
        return self.layer.initial_state(batch_shape)

    def logits(self, params: Tree, tokens: Array, state: Tree = None, **options: Any) -> tuple[Tree, Array]:
        """The final state and the next token's logits at every step. `options` go to `unroll`."""
        state, hs = self.features(params, tokens, state, **options)
        return state, self._read_out(params, hs)

    def loss(self, params: Tree, batch: Tree, state: Tree = None, key: Array | None = None, **options: Any) -> Loss:
        """Mean cross-entropy in nats a token, with the state to carry on. `options` go to `unroll`."""
        mask = batch.get("mask")
        state, hs = self.features(params, batch["inputs"], state, key, mask=mask, **options)
        value = linear_cross_entropy(hs, self._readout_matrix(params), params["readout"]["b"], batch["targets"], mask)
        return Loss(value, state, batch["targets"].size if mask is None else mask.sum())

    def sample(
        self,
        params: Tree,
        key: Array,
        prompt: Any,
        length: int,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        banned: tuple[int, ...] = (),
    ) -> Array:
        """`length` tokens that continue `prompt` [time, *batch]. Temperature 0 always takes the likeliest."""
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
            return self.layer.step(params["layer"], state[0], take_rows(params["embedding"], token)), token  # type: ignore[union-attr]

        uniforms = jax.random.uniform(key, (length, *prompt.shape[1:], 1), hs.dtype)
        return unroll(cast(Layer, _Sampler(step, (state, hs[-1]))), None, uniforms)[1]

    def features(
        self, params: Tree, tokens: Array, state: Tree = None, key: Array | None = None, **options: Any
    ) -> tuple[Tree, Array]:
        """The final state, and what the readout gets [time, *batch, width]: for a loss of your own."""
        embedding_key, layer_key, readout_key = split_key(key, 3)
        table = jnp.asarray(params["embedding"])
        state = self.initial_state(tokens.shape[1:]) if state is None else state  # it tells that these are ids
        if embedding_key is not None and self.dropout:
            xs = dropout(embedding_key, self.dropout, take_rows(table, trees.keep(options.get("mask"), tokens)))
            state, hs = unroll(self.layer, params["layer"], xs, state, key=layer_key, **options)
        else:
            state, hs = unroll(_Embedded(self.layer), (table, params["layer"]), tokens, state, key=layer_key, **options)
        return state, dropout(readout_key, self.dropout, hs)

    def _readout_matrix(self, params: Tree) -> Array:
        return params["embedding"] if self.tied else params["readout"]["w"]

    def _read_out(self, params: Tree, hs: Array) -> Array:
        logits = hs @ self._readout_matrix(params).T
        return logits + along_rows(params["readout"]["b"], logits)


@dataclass(frozen=True)
class _Embedded:
    """A layer that reads ids. Its parameters are (the table, the layer's); its state and keys are the layer's own."""

    layer: Layer

    def init(self, key: Array, input_size: int) -> NoReturn:
        raise TypeError("its parameters are the language model's")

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
