"""Progress on standard error: a bar on a terminal or in a notebook with widgets, and otherwise plain lines."""

import logging
import time
from datetime import timedelta
from importlib.util import find_spec

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from rnn_jax.diagnostics.history import History, finite_mean
from rnn_jax.writing import printable

BAR_SECONDS, LINE_SECONDS = 0.25, 5.0

log = logging.getLogger(__name__)


class ProgressDisplay:
    def __init__(self, steps: int, shown: bool) -> None:
        self.steps, self.tokens = steps, 0
        self.console = Console(stderr=True, quiet=not shown, highlight=False, emoji=False, soft_wrap=True)
        self.live = bool(find_spec("ipywidgets")) if self.console.is_jupyter else self.console.is_terminal
        columns = BarColumn(12), TextColumn("{task.description}", markup=False)
        self.bar = Progress(*columns, console=self.console, auto_refresh=False, disable=not (self.live and shown))
        self.task = self.bar.add_task("compiling", total=steps)
        self.first: tuple[float, int] | None = None  # after compilation
        self.shown_at = time.monotonic()

    def __enter__(self) -> ProgressDisplay:
        if not self.bar.disable:
            self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self.bar.disable:
            self.bar.stop()

    def say(self, message: str) -> None:
        """Shown with the progress, and logged when that is off."""
        if self.console.quiet:
            log.info("%s", message)
        self.console.print(message, markup=False)

    def update(self, history: History, tokens: int) -> None:
        now, step = time.monotonic(), len(history)
        self.tokens += tokens if self.first else 0
        self.first = self.first or (now, step)
        if (
            step in history.validation
            or step == self.steps
            or now - self.shown_at > (BAR_SECONDS if self.live else LINE_SECONDS)
        ):
            self.shown_at = now
            self._show(history, step - self.first[1], max(now - self.first[0], 1e-9))

    def _show(self, history: History, timed_steps: int, seconds: float) -> None:
        step = len(history)
        loss, norm = (finite_mean(history.last(name, 20)) for name in ("loss", "grad_norm"))
        metrics = _listed({name: finite_mean(history.last(name, 20)) for name in history.metrics})
        text = f"{step}/{self.steps}  loss {loss:.4g}{metrics}  grad norm {norm:.3g}"
        if timed_steps:
            left = timedelta(seconds=round((self.steps - step) * seconds / timed_steps))
            text += f"  {self.tokens / seconds:,.0f} tokens/s  {left} left"
        self.bar.update(self.task, completed=step, description=text, refresh=True)
        if step in history.validation:
            curves = {"loss": history.validation} | history.validation_metrics
            figures = {f"validation {name}": curve[step] for name, curve in curves.items() if step in curve}
            self.console.print(f"step {text}{_listed(figures)}", markup=False)
        elif not self.live:
            self.console.print(f"step {text}", markup=False)


def _listed(figures: dict[str, float]) -> str:
    return "".join(f"  {printable(name)} {value:.4g}" for name, value in figures.items())
