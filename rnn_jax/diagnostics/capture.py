"""Looking inside a user's loss function: each `unroll` call and each loss, with the gradient that reaches it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import get_opaque_trace_state

from rnn_jax import trees
from rnn_jax.backend import compiled_by_content
from rnn_jax.bptt.checks import leading_shape
from rnn_jax.bptt.options import UnrollOptions
from rnn_jax.bptt.protocols import Layer
from rnn_jax.bptt.unroll import run
from rnn_jax.diagnostics.calls import Captured, Scored, Unrolled
from rnn_jax.diagnostics.nested import Mailbox
from rnn_jax.losses.calling import LossFunction, call_loss
from rnn_jax.trees import Tree
from rnn_jax.watching import watched_by
from rnn_jax.weights import as_model, buffers_of, joined, weights_of

type Value = Callable[[Tree, Tree], Array]  # (weights, batch) -> the loss


def value_function(loss: LossFunction, params: Tree, state: Tree, key: Array | None) -> Value:
    def value_of(weights: Tree, batch: Tree) -> Array:
        return call_loss(loss, as_model(joined(params, weights, buffers_of(params))), batch, state, key).value

    return value_of


def checked_call(layer: Layer, xs: Tree, options: UnrollOptions) -> tuple[Tree, dict[str, Tree], tuple[int, ...]]:
    """The inputs; the state, restart and flags, as arrays; and the shape (time, *batch)."""
    xs = jax.tree.map(jnp.asarray, xs)
    flags = {"mask": trees.as_flags(options.get("mask")), "reset": trees.as_flags(options.get("reset"))}
    return xs, flags | {name: options.get(name) for name in ("state", "restart")}, leading_shape(layer, xs, options)


class _Recorder:
    """Adds a zero to each call's results. The loss's gradient with respect to that zero is the one sought.

    No value can be handed out of the user's own `jit`, `vmap` or `scan`, so calls in there go to the mailbox.
    """

    def __init__(self, zeros: list[Tree] | None, mailbox: Mailbox, live: Array) -> None:
        self.zeros, self.mailbox, self.live, self.level = zeros, mailbox, live, get_opaque_trace_state()
        self.notes: dict[int, Unrolled | Scored] = {}  # by their place among all calls
        self.results: list[Tree] = []
        self.count = 0

    def unrolled(self, layer: Layer, params: Tree, xs: Tree, options: UnrollOptions) -> tuple[Tree, Tree]:
        with watched_by(None):
            result = run(layer, params, xs, **options)[:2]
            xs, arrays, leading = checked_call(layer, xs, options)
        return self._tap(
            result, Unrolled(params, xs, arrays, result[1], None, None, layer, options.get("truncate"), leading)
        )

    def scored(
        self, losses: Array, predictions: Array | None, targets: Array, mask: Array | None, classes: int | None
    ) -> Array:
        got_probabilities: Array | bool = False
        if classes is not None and predictions is not None:
            sums = predictions.sum(-1)
            got_probabilities = (predictions >= 0).all() & (jnp.abs(sums - 1) < 1e-3).all(where=mask) & sums.any()
        kept = predictions if classes is None else None
        return self._tap(losses, Scored(losses, None, kept, targets, mask, got_probabilities, classes))

    def _tap(self, results: Tree, note: Unrolled | Scored) -> Tree:
        self.count += 1
        if get_opaque_trace_state() != self.level:
            return self.mailbox.tap(self.count, results, note, self.live)
        if self.zeros is not None:
            zeros = self.zeros[len(self.results)]
            results = jax.tree.map(lambda v, z: v + z if trees.is_inexact(v) else v, results, zeros)
        self.notes[self.count] = note
        self.results.append(results)
        return results


def capture(value_of: Value, params: Tree, batch: Tree) -> Captured:
    """The result is on the host."""
    mailbox = Mailbox()
    try:
        return _capture(value_of, weights_of(params), batch, mailbox)
    except Exception:
        if not mailbox.calls:
            raise
    # Such as a call inside the user's own derivative rule. A fault of the loss itself is raised again.
    return _capture(value_of, weights_of(params), batch, Mailbox(is_open=False))


def _capture(value_of: Value, weights: Tree, batch: Tree, mailbox: Mailbox) -> Captured:
    def watched(weights: Tree, zeros: list[Tree] | None, live: Array, batch: Tree) -> tuple[Array, Tree]:
        recorder = _Recorder(zeros, mailbox, live)
        with watched_by(recorder):
            return value_of(weights, batch), (recorder.notes, recorder.results)

    def differentiate(weights: Tree, batch: Tree) -> Tree:
        live = jnp.zeros(())
        zeros = trees.zeros_like(jax.eval_shape(watched, weights, None, live, batch)[1][1])
        with_gradients = jax.value_and_grad(watched, (0, 1, 2), has_aux=True, allow_int=True)
        (value, (notes, _)), (gradients, reaching, receipt) = with_gradients(weights, zeros, live, batch)
        notes = {k: note.with_gradient(d) for (k, note), d in zip(sorted(notes.items()), reaching, strict=True)}
        return value, gradients, notes, receipt

    value, gradients, notes, _ = jax.device_get(compiled_by_content(differentiate, quickly=True)(weights, batch))
    places = {place: [note] for place, note in notes.items()} | mailbox.delivered()
    ordered = [note for place in sorted(places) for note in places[place]]
    calls, scores = [n for n in ordered if isinstance(n, Unrolled)], [n for n in ordered if isinstance(n, Scored)]
    return Captured(value, gradients, calls, scores, len(mailbox.calls - set(places)))
