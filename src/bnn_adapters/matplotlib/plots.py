"""Calibration, and intervals against observations."""

from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes

from bnncore import ClassPrediction, InvalidValueError, Prediction, ShapeError, metrics, to_backend
from bnncore.predictions.base import read_targets
from bnncore.typing import Array, ArrayLike

_LEVELS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


def _on_host(x: Any) -> Any:
    """A prediction or an array in NumPy. Lists and data frames stay, with their labels."""
    is_foreign = hasattr(x, "__dlpack__") and not isinstance(x, np.ndarray)
    return to_backend(x, "numpy") if is_foreign or isinstance(x, Prediction) else x


def _legend(ax: Axes) -> None:
    if ax.get_legend_handles_labels()[0]:
        for text in ax.legend(frameon=False, loc="upper left").get_texts():
            text.set_parse_math(False)  # a label may hold dollar signs


def plot_calibration(
    prediction: Prediction[Any] | ArrayLike[Array],
    targets: ArrayLike[Array],
    *,
    bins: int = 10,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot what a prediction claims against what happens. A calibrated one follows the diagonal.

    Parameters
    ----------
    prediction
        For classes or their probabilities, the plot is accuracy against confidence, and a point's
        area grows with its share of the labels. Otherwise it is the intervals' coverage against
        their level, with ``fractional=True``.
    targets
        The true labels or values.
    bins
        The number of bins of confidence.
    label
        The curve's name in a legend, to compare several in one plot.
    ax
        Where to draw. The default is pyplot's current axes.

    Returns
    -------
    The axes.
    """
    prediction, targets = _on_host(prediction), _on_host(targets)
    if isinstance(prediction, Prediction) and not isinstance(prediction, ClassPrediction):
        claimed, sizes, names = np.array(_LEVELS), 16.0, ("level of the interval", "coverage")
        shares = [
            metrics.interval_coverage(prediction, targets, level=level, fractional=True)
            for level in _LEVELS
        ]
        found = np.array(shares)
    else:
        table = np.array(metrics.reliability(prediction, targets, bins=bins))
        (counts, claimed, found), names = table[:, table[0] > 0], ("confidence", "accuracy")
        sizes = 4 + 400 * counts / counts.sum()
    ax = ax or pyplot.gca()
    ax.plot([0, 1], [0, 1], ":", color="grey")
    (line,) = ax.plot(claimed, found, linewidth=1, label=label)
    ax.scatter(claimed, found, sizes, color=line.get_color(), alpha=0.6, linewidths=0)
    ax.set(xlabel=names[0], ylabel=names[1])
    _legend(ax)
    return ax


def plot_intervals(
    prediction: Prediction[Any],
    targets: ArrayLike[Array],
    *,
    level: float = 0.95,
    output: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the intervals and the observations, with the rows in the order of their medians.

    Parameters
    ----------
    prediction
        A prediction of numbers or counts.
    targets
        The true values. Those outside their intervals are drawn in red.
    level
        The probability inside an interval.
    output
        Which column to draw, if the targets have several.
    ax
        Where to draw. The default is pyplot's current axes.

    Returns
    -------
    The axes.
    """
    if isinstance(prediction, ClassPrediction) or not isinstance(prediction, Prediction):
        raise InvalidValueError(
            "plot_intervals needs a prediction of numbers. For classes, use plot_calibration."
        )
    prediction = _on_host(prediction)
    y = read_targets(prediction, "targets", _on_host(targets))[1]
    table = np.array((prediction.quantile(0.5), *prediction.interval(level), y))
    table = table.reshape(4, len(table[0]), -1)
    if (0 if output is None else output) not in range(count := table.shape[2]) or (
        output is None and count > 1
    ):
        raise ShapeError(f"The targets have {count} columns. Pass output= from 0 to {count - 1}.")
    table = table[..., output or 0]
    middle, lower, upper, y = table[:, table[0].argsort()]
    ax, rows, inside = ax or pyplot.gca(), np.arange(len(y)), (lower <= y) & (y <= upper)
    name = f"{100 * level:g}% interval"
    ax.fill_between(rows, lower, upper, step="mid", alpha=0.25, linewidth=0, label=name)
    ax.plot(rows, middle, label="median")
    size = float(np.clip(2000 / len(y), 1, 10))
    ax.scatter(rows[inside], y[inside], size, "black", linewidths=0, label="inside")
    ax.scatter(rows[~inside], y[~inside], 2 * size, "tab:red", linewidths=0, label="outside")
    ax.set(xlabel="rows, sorted by the median", ylabel="target")
    _legend(ax)
    return ax
