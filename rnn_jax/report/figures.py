"""What all plots share. No pyplot is involved, so nothing opens a window or changes global state."""

import io
import warnings

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure


class Plot(Figure):
    """A figure that shows itself in a notebook."""

    def set_margins(self, left: float, bottom: float, right: float, top: float) -> None:
        """In inches, in place of the layout engine, which draws the figure once more."""
        width, height = self.get_size_inches()
        self.set_layout_engine(None)
        self.subplots_adjust(left / width, bottom / height, 1 - right / width, 1 - top / height)

    def _repr_svg_(self) -> str:
        """The text stays text, so the viewer's fonts draw scripts that matplotlib has no font for."""
        buffer = io.StringIO()
        with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            self.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
        return buffer.getvalue()


def new_plot(x: str, y: str, size: tuple[float, float] = (6.4, 3.2)) -> tuple[Plot, Axes]:
    figure = Plot(size, layout="constrained")
    axes = figure.add_subplot(xlabel=literal(x), ylabel=literal(y))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return figure, axes


def literal(text: str) -> str:
    """Keep a user's text from being read as mathematics, and make its control characters visible."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text).replace("$", r"\$")
