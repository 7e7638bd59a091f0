"""Whether the inputs say anything about the targets, and how far back. The model has no part in this.

The statistic is the largest correlation between a target and a simple feature of the inputs: an input at some lag, or a
running sum of inputs or of their products. It counts if it clearly exceeds what other rows' targets reach.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rnn_jax.diagnostics.calls import Captured, Unrolled
from rnn_jax.layers.bidirectional import reads_ahead

FEATURES, MULTIPLIED, DELAYS = 12, 6, (1, 2, 4)
SHUFFLES, MARGIN = 30, 1.15
MIN_TARGETS, MAX_ROWS, MAX_CALLS = 16, 256, 4


class Signal(NamedTuple):
    strength: float  # the correlation
    noise: float  # the strongest that other rows' targets reach
    lag: int | None  # steps from the input to the target, negative for a later input; None for a running sum

    @property
    def found(self) -> bool:
        return self.strength > MARGIN * self.noise

    def __str__(self) -> str:
        if self.lag is None or self.lag == 0:
            source = "a running sum over the inputs" if self.lag is None else "the input of their own step"
        else:
            source = f"the input {abs(self.lag)} steps {'before' if self.lag > 0 else 'after'} them"
        return f"the targets correlate with {source} ({self.strength:.2f}; by chance {self.noise:.2f})"


def signal_of(captured: Captured) -> Signal | None:
    """None if the batch is too small to tell."""
    calls = captured.unrolled[:MAX_CALLS]
    return _best(
        [signal for call in calls for answers in _answers(call, captured) for signal in _signals(call, *answers)]
    )


def signal_across_rows(call: Unrolled) -> Signal | None:
    """If what the model gets wrong follows from the inputs of earlier rows, far more than from its own row's."""
    xs, errors, read = call.table(call.xs), call.table(call.dys), call.read
    if min(call.length, call.rows) < 4 or read.mean() < 0.5:
        return None
    arrays = {"mask": call.valid.T}
    turned = dataclasses.replace(call, xs=xs.swapaxes(0, 1), arrays=arrays, leading=(call.rows, call.length))
    across = _best([s for s in _signals(turned, errors.swapaxes(0, 1), read.T) if s.lag is not None])
    if across is None or not (across.lag or 0) > 0 or across.strength < 1.5 * across.noise:
        return None
    along = _best(_signals(call, errors, read))
    return across if along is None or across.strength > 1.3 * along.strength else None


def _best(signals: list[Signal]) -> Signal | None:
    """A lag says more than a sum that holds the same input."""
    return max(signals, key=lambda s: (s.found, s.strength * (0.9 if s.lag is None else 1)), default=None)


def _signals(call: Unrolled, answers: np.ndarray, asked: np.ndarray) -> list[Signal]:
    """The best lag's, and the best sum's. Later inputs count only for a layer that reads them."""
    answers, asked = answers[:, :MAX_ROWS], asked[:, :MAX_ROWS]
    valid = call.valid[:, :MAX_ROWS]
    if asked.sum() < MIN_TARGETS or asked.shape[1] < 4 or not valid.any():
        return []
    y, x = _features(answers, asked), _features(call.table(call.xs)[:, :MAX_ROWS], valid)
    few = x[..., :MULTIPLIED]
    first, second = np.triu_indices(few.shape[-1])
    delayed = [few * np.pad(few, [(k, 0), (0, 0), (0, 0)])[: len(x)] for k in DELAYS]
    pairs = few[..., first] * few[..., second]
    sums = np.concatenate([x, pairs, *delayed], -1).cumsum(0)
    sums = _standardised(sums - _step_means(sums, asked), asked)
    size = 2 * len(x)

    def by_lag(later: np.ndarray, earlier: np.ndarray) -> np.ndarray:
        """From two spectra: the sums of products [lag, n, m]. From the middle on, the lags are negative."""
        return np.fft.irfft(later.mT @ earlier.conj(), size, 0)

    xs, flags, squares = (np.fft.rfft(v, size, 0) for v in (x, asked[..., None], x**2))
    # A lag at which few targets have an input counts for less.
    scale = np.sqrt(asked.sum() * np.maximum(by_lag(flags, squares), asked.sum()))

    def correlations(rows: np.ndarray) -> tuple[np.ndarray, float]:
        moved = (y.sum(0)[rows] if asked.sum(0).max() == 1 else y[:, rows]) * asked[..., None]
        moved *= np.linalg.norm(y) / (np.linalg.norm(moved) or 1)  # rows of other lengths lose some of their targets
        with_sums = np.abs(np.tensordot(moved, sums, ((0, 1), (0, 1)))).max() / asked.sum()
        with_inputs = np.abs(by_lag(np.fft.rfft(moved, size, 0), xs) / scale).max((1, 2))
        return with_inputs[: size if reads_ahead(call.layer) else len(x)], float(with_sums)

    rng, rows = np.random.default_rng(0), np.arange(asked.shape[1])
    (lags, summed), shuffled = correlations(rows), [correlations(rng.permutation(rows)) for _ in range(SHUFFLES)]
    noise, best = np.max([(lags.max(), summed) for lags, summed in shuffled], 0), int(lags.argmax())
    both = (
        Signal(float(lags[best]), float(noise[0]), best if best < len(x) else best - size),
        Signal(summed, float(noise[1]), None),
    )
    return [signal for signal in both if signal.noise > 0]


def _answers(call: Unrolled, captured: Captured) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The targets [time, rows, n], and where there is one.

    Under a user's own loss, the gradient at the outputs serves: at chance it is a constant less the target. A row's
    single target is tried at its last step and at the batch's, for a cause that is timed from the end or the start.
    """
    answers, asked = call.table(call.dys), call.read
    for score in captured.scored[::-1]:
        targets, weights = (score.by_row(v, call.rows) for v in (score.targets, score.weights))
        if targets is None or weights is None:
            continue
        answers, asked = targets, weights.any(-1)
        if len(targets) != call.length:
            flat = targets.swapaxes(0, 1).reshape(call.rows, -1)
            answers = np.broadcast_to(flat, (call.length, *flat.shape))
            asked = call.valid & (np.cumsum(call.valid[::-1], 0)[::-1] == 1) & weights.any((0, 2))
    yield answers, asked
    if asked.sum(0).max() == 1 and asked[:-1].any():
        at_the_end = np.broadcast_to(answers[asked.argmax(0), np.arange(call.rows)], answers.shape)
        yield at_the_end, (np.arange(call.length) == call.length - 1)[:, None] & asked.any(0)


def _features(values: np.ndarray, used: np.ndarray) -> np.ndarray:
    """A few of unit variance, which hold nothing that the step's number alone would tell."""
    if np.issubdtype(values.dtype, np.integer):
        ids, counts = np.unique(values[used][:, 0], return_counts=True)
        values = values[..., :1] == ids[np.argsort(-counts)[:FEATURES]]
    values = np.where(used[..., None], np.real(values), 0).astype(np.float64)
    values = _standardised(values - _step_means(values, used), used)
    if values.shape[-1] > FEATURES:
        values = _standardised(values @ np.linalg.svd(values[used][:1024], full_matrices=False)[2][:FEATURES].T, used)
    return values


def _step_means(values: np.ndarray, used: np.ndarray) -> np.ndarray:
    """Steps with few rows share the mean of all."""
    counts, sums = used.sum(1)[:, None, None], np.sum(values, 1, keepdims=True, where=used[..., None])
    return np.where(counts >= max(4, used.shape[1] // 2), sums / np.maximum(counts, 1), sums.sum(0) / counts.sum())


def _standardised(values: np.ndarray, used: np.ndarray) -> np.ndarray:
    spread = np.sqrt(np.mean(values[used] ** 2, 0))
    return np.where(used[..., None] & (spread > 1e-7 * spread.max()), values / np.where(spread > 0, spread, 1), 0)
