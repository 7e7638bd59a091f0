"""What the curves of a run say."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rnn_jax.diagnostics.evidence import Evidence, Finding
from rnn_jax.diagnostics.history import History

MIN_STEPS = 50
BLOCKS = 20


class Course(NamedTuple):
    """The training loss, as medians of twenty blocks of steps."""

    losses: np.ndarray
    blocks: np.ndarray
    start: float
    noise: float  # of one step's loss, late in the run

    @property
    def fell(self) -> bool:
        """Whether some block lay clearly below the first loss, or below the first block, which is less noisy."""
        lowest, least = self.blocks.min(), 0.05 * abs(self.start)
        opening = min(self.blocks[0], self.start + 3 * self.noise)
        from_block = opening - lowest > max(least, 6 * self.noise / np.sqrt(self.width))
        return bool(from_block or self.start - lowest > max(least, 3 * self.noise))

    @property
    def stalled(self) -> bool:
        """Whether the run gained under a tenth after its opening steps, which any model gains from the mean alone."""
        early, late = min(self.start, self.blocks[1]), np.median(self.blocks[-3:])
        return bool(late > 0.9 * early and late > 0.05 * self.start)

    @property
    def overshot(self) -> bool:
        """Whether updates made the loss worse, at the end or for a while, which too low a rate cannot do."""
        margin = 0.1 * abs(self.start)
        return bool(
            self.blocks[-1] > self.start + margin or self.blocks.max() > self.start + max(margin, 3 * self.noise)
        )

    @property
    def width(self) -> int:
        return len(self.losses) // BLOCKS


def course_of(history: History) -> Course | None:
    """None for a run too short to judge."""
    losses = history["loss"]
    losses = losses[np.isfinite(losses)]
    if len(losses) < MIN_STEPS:
        return None
    blocks = np.array([np.median(block) for block in np.array_split(losses, BLOCKS)])
    noise = np.median(np.abs(np.diff(losses[len(losses) // 2 :])))
    return Course(losses, blocks, float(losses[0]), float(noise))


def loss_curve(evidence: Evidence) -> Iterator[Finding]:
    course = course_of(evidence.history)
    if course is None:
        return
    blocks, start, width = course.blocks, course.start, course.width
    if not course.fell:
        fix = "Lower --lr tenfold." if course.overshot else "Raise --lr tenfold."
        yield Finding(
            "loss-never-fell",
            f"The loss began at {start:.4g} and was {blocks[-1]:.4g} after {len(course.losses)} "
            f"steps, at best {blocks.min():.4g}.",
            f"{fix} If that does not help, check that the targets depend on the inputs.",
        )
        return
    lowest = np.minimum.accumulate(blocks)
    rise = blocks - lowest
    jumped = (rise > 0.3 * (start - lowest)) & (rise > 0.25 * np.abs(lowest)) & (start - lowest > 0.1 * abs(start))
    late = course.losses[len(course.losses) // 2 :]
    swing = np.subtract(*np.percentile(late, [90, 10]))
    if jumped[-1] and jumped[-2]:
        block = np.flatnonzero(~jumped)[-1] + 1
        yield Finding(
            "loss-jumped",
            f"The loss fell from {start:.4g} to {lowest[block]:.4g}, then jumped to {blocks[block]:.4g} near step "
            f"{block * width} and stayed up.",
            "Lower --lr, keep --clip on, and look at the batches near that step. The best checkpoint is kept: --best.",
        )
    elif (
        swing > 0.5 * abs(np.median(late))
        and swing > 0.5 * (start - blocks.min())
        and blocks[-5:].mean() > 0.8 * blocks[10:15].mean()
    ):
        yield Finding(
            "oscillation",
            f"In the second half the loss swings by {swing:.3g} around {np.median(late):.3g}, against a total gain of "
            f"{start - blocks.min():.3g}.",
            "Lower --lr, clip with --clip 1, or raise --batch to 32 or more.",
        )
    elif blocks.max() > start + max(0.5 * abs(start), 6 * course.noise) and blocks[-1] > 0.5 * start:
        yield Finding(
            "loss-overshot",
            f"The loss rose from {start:.4g} to {blocks.max():.4g} near step {(blocks.argmax() + 1) * width}, and has "
            f"only come back to {blocks[-1]:.4g}.",
            "Lower --lr tenfold, or lengthen --warmup.",
        )


def clipping(evidence: Evidence) -> Iterator[Finding]:
    half = len(evidence.history) // 2
    if half >= MIN_STEPS // 2 and (share := evidence.history.last("clipped", half).mean()) > 0.5:
        threshold = f" against a threshold of {evidence.clip:g}" if evidence.clip else ""
        yield Finding(
            "clipping-on-most-steps",
            f"{share:.0%} of the last {half} steps were clipped; their median gradient norm is "
            f"{np.nanmedian(evidence.history.last('grad_norm', half)):.3g}{threshold}.",
            "Lower --lr, or let --norm-control do it, rather than raise --clip.",
        )


def validation(evidence: Evidence) -> Iterator[Finding]:
    history, course = evidence.history, course_of(evidence.history)
    if course is None or history.best_step is None or not history.evaluations_since_best:
        return
    best, (*_, last) = history.validation[history.best_step], history.validation.values()
    then = course.blocks[min(BLOCKS - 1, (history.best_step - 1) * BLOCKS // len(history))]
    if last > best + 0.03 * abs(best) and last - best > 0.01 * abs(course.start) and course.blocks[-1] < then:
        yield Finding(
            "overfitting",
            f"The validation loss was {best:.4g} at step {history.best_step} and has risen to {last:.4g}, while the "
            f"training loss fell from {then:.4g} to {course.blocks[-1]:.4g}.",
            "Use the best checkpoint (--best). Train with --dropout 0.2, --patience 2, a smaller "
            "--hidden or more data.",
        )


def skipped_steps(evidence: Evidence) -> Iterator[Finding]:
    if (steps := np.flatnonzero(evidence.history["skipped"]) + 1).size:
        yield Finding(
            "skipped-steps",
            f"{len(steps)} of {len(evidence.history)} steps were not finite and were skipped, first step {steps[0]}.",
            "Diagnose the batch kept in bad_batch.npz; if it is sound, lower --lr.",
        )
