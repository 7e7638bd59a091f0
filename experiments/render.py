"""Tables and plots from the experiments' JSON. As a script, it refreshes results/*.png and the docs."""

import json
import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

RESULTS = Path(__file__).parent / "results"
PAGES = sorted(Path(__file__).parents[1].glob("docs/experiments/*.md"))


class Plot(NamedTuple):
    title: str
    x: str
    y: str
    log: str = ""  # the logarithmic axes: "x", "y" or "xy"


def cell(value):
    """A label, or a median with the range of the seeds, down to the first digit in which they differ."""
    if not isinstance(value, dict):
        return str(value)
    seeds = [v for v in value["seeds"] if v is not None]
    if value["median"] is None:
        return "never"
    median, low, high = value["median"], min(seeds), max(seeds)
    size = abs(median) or max(abs(low), abs(high)) or 1
    first = math.floor(math.log10(size))
    digits = 4 if low == high else min(4, max(2, first - math.floor(math.log10(high - low)) + 1))

    def shown(v):
        if v and not 1e-3 <= size < 1e9:
            return f"{v:.{digits - 1 - (high - low > size / 2)}e}".replace("e-0", "e-")
        if low == high or all(seed == round(seed) for seed in seeds):
            return f"{v:,.0f}" if abs(v) >= 1e3 else f"{v:.4g}"
        return f"{v:,.{max(0, digits - 1 - first)}f}"

    ends = shown(low), "never" if None in value["seeds"] else shown(high)
    return shown(median) if ends[0] == ends[1] else f"{shown(median)} ({ends[0]} to {ends[1]})"


def tables(results):
    """Each table's Markdown, by its title."""
    rows_by_title = {}
    for part in results.values():
        for title, rows in part["tables"].items():
            rows_by_title.setdefault(title, []).extend(rows)
    return {title: markdown(rows) for title, rows in rows_by_title.items()}


def markdown(rows):
    columns = list(dict.fromkeys(name for row in rows for name in row))
    lines = [columns, ["---"] * len(columns), *([cell(row.get(name, "")) for name in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def draw(results, path):
    """Each line is the median of the seeds, in a band from the lowest to the highest."""
    plots = {}
    for part in results.values():
        for title, plot in part["plots"].items():
            plots.setdefault(title, plot | {"lines": {}})["lines"].update(plot["lines"])
    if not plots:
        return
    columns = 2 if len(plots) == 4 else min(3, len(plots))
    rows = -(-len(plots) // columns)
    figure = Figure((max(6, 4.6 * columns), 3.6 * rows), layout="constrained")
    for number, plot in enumerate(plots.values(), 1):
        axes = figure.add_subplot(rows, columns, number, title=plot["title"], xlabel=plot["x"], ylabel=plot["y"])
        for label, line in plot["lines"].items():
            x, median, low, high = (np.array(line[name], float) for name in ("x", "median", "low", "high"))
            (drawn,) = axes.plot(x, median, marker="." if len(x) < 15 else "", label=label)
            axes.fill_between(x, low, high, color=drawn.get_color(), alpha=0.15, linewidth=0)
        for axis in plot["log"]:
            getattr(axes, f"set_{axis}scale")("log", nonpositive="mask")
        places = sorted({x for line in plot["lines"].values() for x in line["x"]})
        if "x" in plot["log"] and len(places) < 9:
            axes.set_xticks(places, [f"{x:g}" for x in places])
            axes.set_xticks([], minor=True)
        axes.grid(alpha=0.25)
        axes.legend(fontsize=8)
    figure.savefig(path, dpi=80)


def refreshed(page):
    """The page, with the table under each `<!-- script: title -->` made anew."""

    def table(match):
        results = json.loads((RESULTS / f"{match['script']}.json").read_text())
        return f"{match['marker']}\n\n{tables(results)[match['title']]}\n"

    marked = r"(?P<marker><!-- (?P<script>\w+): (?P<title>.+) -->)\n(\n(\|.*\n)+)?"
    return re.sub(marked, table, page.read_text("utf-8"))


if __name__ == "__main__":
    for file in RESULTS.glob("*.json"):
        draw(json.loads(file.read_text()), file.with_suffix(".png"))
    for page in PAGES:
        page.write_text(refreshed(page), "utf-8")
