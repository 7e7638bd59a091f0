"""The diagnosis as one self-contained HTML page."""

import base64
import html
from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np

from rnn_jax.diagnostics.diagnose import Diagnosis
from rnn_jax.report.dynamics import plot_lyapunov_spectrum
from rnn_jax.report.figures import Plot
from rnn_jax.report.plots import plot_gates, plot_gradient_by_lag, plot_truncation
from rnn_jax.report.training import metric_names, plot_gradient_norm, plot_learning_rate, plot_loss, plot_metric
from rnn_jax.writing import write_whole

MAX_DRAWN_CELLS = 6  # the tables have them all


@dataclass(frozen=True)
class Report:
    """A diagnosis as one self-contained HTML page. It shows itself in a notebook; `save` writes it to a file.

    Args:
        diagnosis: what to show, as from `diagnose`.
    """

    diagnosis: Diagnosis

    def curves(self) -> dict[str, Plot]:
        """The plots by their titles."""
        diagnosis, history, plots = self.diagnosis, self.diagnosis.history, {}
        if len(history):
            plots = {"Loss": plot_loss(history)}
            plots |= {f"Metric: {name}": plot_metric(history, name) for name in metric_names(history)}
            plots["Gradient norm"] = plot_gradient_norm(history, diagnosis.clip)
        if np.isfinite(history["lr"]).any():
            plots["Learning rate"] = plot_learning_rate(history)
        cells = list(diagnosis.cells.items())[:MAX_DRAWN_CELLS]
        lags = {f"{name}: {field}": curve for name, cell in cells for field, curve in cell.lag.items()}
        if lags:
            plots["Gradient against lag"] = plot_gradient_by_lag(lags)
        for measured in diagnosis.measurements[:1]:
            plots["What truncation costs"] = plot_truncation(measured.truncation, measured.window)
        spectra = {name: c.lyapunov for name, c in cells if c.lyapunov is not None and np.isfinite(c.lyapunov).any()}
        if spectra:
            plots["Lyapunov spectrum"] = plot_lyapunov_spectrum(spectra)
        for plot in plots.values():
            plot.set_margins(0.95, 0.5, 0.15, 0.25)
            low, high = plot.axes[0].get_ylim()
            if 0 < 100 * low < high:  # minor ticks take most of the time that a logarithmic axis is drawn in
                plot.axes[0].minorticks_off()
        return plots

    def heat_maps(self) -> dict[str, Plot]:
        """The gates' heat maps by their cells' names."""
        cells = [(name, cell.gate_sample) for name, cell in self.diagnosis.cells.items() if cell.gate_sample]
        return {name: plot_gates(sample, self.diagnosis.labels) for name, sample in cells[:MAX_DRAWN_CELLS]}

    def html(self) -> str:
        """The page's text, with the plots inside it."""
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("rnn_jax.report", "."), autoescape=True, undefined=jinja2.StrictUndefined
        )
        environment.filters |= {"image": _image, "number": _number, "median": np.median}
        template = environment.get_template("page.html")
        return template.render(diagnosis=self.diagnosis, curves=self.curves(), heat_maps=self.heat_maps())

    def save(self, path: str | Path) -> Path:
        """Write the page to a file, and return its path.

        Args:
            path: the HTML file. One that exists is replaced.
        """
        write_whole(path, self.html().encode(errors="replace"))
        return Path(path)

    def _repr_html_(self) -> str:
        return f'<iframe sandbox srcdoc="{html.escape(self.html())}" style="width:100%;height:800px;border:0"></iframe>'


def _image(plot: Plot) -> str:
    """As an image, an SVG can run no script and load nothing."""
    return "data:image/svg+xml;base64," + base64.b64encode(plot._repr_svg_().encode()).decode()


def _number(value: float | None) -> str:
    return "unavailable" if value is None else f"{float(value):.3g}"
