"""Fixed points, and Lyapunov spectra."""

from collections.abc import Mapping

import jax
import numpy as np
from matplotlib.ticker import MaxNLocator
from mpl_toolkits.mplot3d import Axes3D
from numpy.typing import ArrayLike

from rnn_jax.diagnostics.fixed_points import FixedPoints
from rnn_jax.diagnostics.state_vectors import as_vectors
from rnn_jax.report.figures import Plot, literal, new_plot
from rnn_jax.trees import Tree

SHOWN_ROWS = 16
_STYLES = {"stable": ("C0", "o"), "unstable": ("C3", "x"), "marginal": ("C2", "s"), "slow": ("C1", "^")}


def plot_fixed_points(found: FixedPoints, trajectories: Tree = None) -> Plot:
    """A figure of the points along the first three principal components, and their eigenvalues around the unit circle.

    A state of one or two numbers is drawn as it is.

    Args:
        found: the points, as from `fixed_points`.
        trajectories: states `[time, *batch, ...]`, as from `unroll_states`. If given, they decide the components, and
            their first rows are drawn.
    """
    points = np.asarray(as_vectors(found.states, (len(found),)))
    size = points.shape[1]
    paths = np.zeros((0, 0, size)) if trajectories is None else _paths(trajectories, found)
    points, paths = _projected(points, paths)
    figure = Plot((10, 4.6), layout="constrained")
    space = figure.add_subplot(1, 2, 1, projection="3d" if size > 2 else None)
    plane = figure.add_subplot(1, 2, 2, xlabel="eigenvalue, real part", ylabel="imaginary part")
    plane.set_aspect("equal", adjustable="datalim")
    if isinstance(space, Axes3D):
        space.set_box_aspect(None, zoom=0.9)  # the layout leaves no room for the third label
    for axis, number in zip("xyz"[:size], (1, 2, 3), strict=False):
        space.set(**{f"{axis}label": f"{'component' if size > 2 else 'state'} {number}"})
    space.locator_params(nbins=5)
    for path in paths.swapaxes(0, 1)[:SHOWN_ROWS]:
        space.plot(*path.T, color="gray", linewidth=0.5, alpha=0.3)
    angles = np.linspace(0, 2 * np.pi, 200)
    plane.plot(np.cos(angles), np.sin(angles), color="gray", linewidth=0.8)
    for kind, (color, marker) in _STYLES.items():
        if (chosen := found.kinds == kind).any():
            style, zorder = color + marker, 3 + (kind == "stable")
            space.plot(*points[chosen].T, style, zorder=zorder, label=f"{chosen.sum()} {kind}")
            values = found.eigenvalues[chosen].ravel()
            plane.plot(values.real, values.imag, style, zorder=zorder, markersize=3, alpha=0.6)
    if len(found):
        figure.legend(frameon=False, ncols=4, loc="outside upper center")
    else:
        figure.suptitle("No point was found")
    return figure


def _paths(trajectories: Tree, found: FixedPoints) -> np.ndarray:
    """[time, rows, n]"""
    leaves, points = jax.tree.leaves(trajectories), jax.tree.leaves(found.states)
    leading = leaves[0].shape[: leaves[0].ndim - points[0].ndim + 1]
    if not leading or [v.shape for v in leaves] != [leading + v.shape[1:] for v in points]:
        raise ValueError(
            f"trajectories must be states [time, *batch, ...] like the points' {[v.shape for v in points]}, got "
            f"{[v.shape for v in leaves]}"
        )
    vectors = np.asarray(as_vectors(trajectories, leading))
    return vectors.reshape(len(vectors), -1, vectors.shape[-1])


def _projected(points: np.ndarray, paths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    size = points.shape[1]
    if size <= 2:
        return points @ np.eye(size, 2), paths @ np.eye(size, 2)
    cloud = paths.reshape(-1, size) if paths.size else points
    cloud = cloud[np.isfinite(cloud).all(1)]
    centre = cloud.sum(0) / max(len(cloud), 1)
    components = np.linalg.eigh((cloud - centre).T @ (cloud - centre))[1][:, :-4:-1]
    return (points - centre) @ components, (paths - centre) @ components


def plot_lyapunov_spectrum(spectra: Mapping[str, ArrayLike] | ArrayLike) -> Plot:
    """A figure of Lyapunov exponents by rank. A line is the rows' median, in the band of their extremes.

    Args:
        spectra: exponents `[*batch, count]`, or several such by name.
    """
    figure, axes = new_plot("rank", "Lyapunov exponent, nats a step")
    axes.axhline(0, color="gray", linewidth=0.8)
    named = spectra if isinstance(spectra, Mapping) else {"": spectra}
    for name, spectrum in named.items():
        rows = np.reshape(spectrum, (-1, np.shape(spectrum)[-1]))
        ranks = np.arange(1, rows.shape[1] + 1)
        low, median, high = np.nanquantile(rows, [0, 0.5, 1], axis=0)
        (line,) = axes.plot(ranks, median, marker=".", label=literal(name))
        axes.fill_between(ranks, low, high, color=line.get_color(), alpha=0.25, linewidth=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if any(named):
        axes.legend(frameon=False)
    return figure
