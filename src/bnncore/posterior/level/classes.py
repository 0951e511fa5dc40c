"""How overconfident a classifier is on unseen rows, by two ways of leaving each training row out.

Each gives an error rate, and so the temperature at which the network's doubt equals that rate.
Kernel ridge regression on the labels is close for few classes, but far too high where it learns
worse than the network, and too low where the features have learnt the labels. A Newton step on the
network's own margins is rougher, and fails in neither way, so it bounds the first on both sides.
"""

import math
from typing import NamedTuple

from bnncore.backend import backend_of
from bnncore.backend.registry import numpy
from bnncore.likelihoods.temperature import TEMPERATURES
from bnncore.maths.cholesky import solve_from_factor
from bnncore.maths.softmax import outcomes, precise_residuals
from bnncore.maths.special import log_softmax
from bnncore.posterior.level.sample import Rows
from bnncore.posterior.level.tangents import Tangents
from bnncore.typing import HostArray

_RESOLVED = 1e-3  # of the mean eigenvalue: weaker directions do not count as learnt
_ALIGNED = 0.25  # a cosine that rows reach only if the weights were trained on them
_RIDGES, _MIXES = (0.01, 0.1, 1.0), 2
# These were fitted on the networks of benchmarks/zoo.py, outside its reported sets.
STEP_WITH_RIDGE = 2.5  # margins fall so much farther where features are learnt too
_TOO_HIGH = (1.4, 2.4)  # the least and most factor by which that step's temperature errs
_TOO_HIGH_ALONE = 1.8  # the same for a step of 1, which no ridge regression checks
_RIDGE_SCALE, _RIDGE_POWER = 0.75, 1.2  # a temperature near 1 is within the estimate's own error
_CLEARLY_SHARPER, _TRUST = 0.85, 0.7


class Margins(NamedTuple):
    """For each row, along its residual: the logits, and the loss's slope and curvature."""

    margin: HostArray
    slope: HostArray
    curvature: HostArray
    copies: HostArray


class Labels(NamedTuple):
    """`logits`, `labels` and a unit margin's `shift` ``(n, t, c)``, and `weight` ``(n, t)``."""

    logits: HostArray
    labels: HostArray
    weight: HostArray
    shift: HostArray


def _read(rows: Rows, binary: bool) -> tuple[HostArray, HostArray, HostArray]:
    """Logits, the labels' shares and weights. A binary label becomes a position of two classes."""
    np, (n, _, c) = numpy(), rows.outputs.shape
    logits, labels = rows.outputs.astype(float), rows.targets.astype(float)
    if binary:
        logits = np.stack([0 * logits, logits], axis=-1).reshape(n, -1, 2)
        return logits, outcomes(labels, True).reshape(n, -1, 2), rows.weight.repeat(c, axis=1)
    return logits, labels if labels.shape[-1] > 1 else (labels == np.arange(c)) * 1.0, rows.weight


def by_labels(rows: Rows, binary: bool) -> tuple[Labels, HostArray]:
    """Rows of one position, and directions ``(n, k, 1, c)`` that stand for all centred logits."""
    np, (n, _, c) = numpy(), rows.outputs.shape
    mixes = np.random.default_rng(0).standard_normal((min(_MIXES, c - 1 + binary), 1, c))
    mixes = mixes if binary else mixes - mixes.mean(-1, keepdims=True)
    logits, labels, weight = _read(rows, binary)
    directions = np.repeat(mixes[None].astype(rows.outputs.dtype), n, axis=0)
    return Labels(logits, labels, weight * rows.copies[:, None], logits[..., :0]), directions


def by_margins(rows: Rows, binary: bool) -> tuple[Margins, Labels, HostArray]:
    """The rows' margins and labels, and each one's direction ``(n, 1, t, c)`` in the outputs."""
    np, n, (logits, labels, weight) = numpy(), len(rows.weight), _read(rows, binary)
    probs = np.exp(log_softmax(logits))
    residuals = precise_residuals(labels, probs) * weight[..., None]
    slope = np.maximum(residuals, 0).sum((1, 2))
    direction = residuals / np.where(slope > 0, slope, 1)[:, None, None]
    shift = np.maximum(direction, 0)
    shift /= np.where(slope > 0, np.square(shift).sum((1, 2)), 1)[:, None, None]
    centred = shift - (probs * shift).sum(-1, keepdims=True)
    curvature = (weight[..., None] * probs * centred**2).sum((1, 2))
    margins = Margins((direction * logits).sum((1, 2)), slope, curvature, rows.copies)
    direction = (direction[..., 1] if binary else direction).reshape(n, 1, *rows.outputs.shape[1:])
    weight = weight * rows.copies[:, None]
    return margins, Labels(logits, labels, weight, shift), direction.astype(rows.outputs.dtype)


def falls(rows: Margins, tangents: Tangents) -> HostArray:
    """How far each row's margin falls without it.

    Weight decay and early stopping act as a prior. At its mode, ``prior w = J' slope``. Away
    from the mode, the two sides' lengths give too strong a prior, and their projections on ``w``
    too weak a one, so this takes the geometric mean.
    """
    np, ops = numpy(), backend_of(rows.slope)
    kernel, squares = tangents.kernel(0, np.arange(len(rows.slope)))
    z, force = tangents.learnt(0, rows.margin, centred=False), rows.copies * rows.slope
    if not (squares.any() and z.any() and force.any()):
        return np.zeros_like(z)
    force, scale = force / force.max(), force.max()  # a saturated loss would underflow in squares
    lower = ops.cholesky(kernel, np.asarray(_RESOLVED * squares.mean()))
    apart = force**2 @ squares
    pull = max(force @ kernel @ force, 1e-9 * apart)  # it may cancel to rounding
    energy = z @ solve_from_factor(lower, z[:, None])[:, 0]
    cosine = force @ z / math.sqrt(pull * energy)
    prior = math.sqrt(pull / energy * max(cosine, _ALIGNED))
    # The pulls of rows that the network never learnt neither follow its weights nor cancel.
    learnt = np.clip(max(cosine / _ALIGNED, 1 - pull / apart), 0, 1)
    root = np.sqrt(rows.copies * rows.curvature / scale)
    lower = ops.cholesky(root[:, None] * kernel * root, np.asarray(prior))
    explained = ops.sum_squares(ops.solve_triangular(lower, root[:, None] * kernel).T)
    variance = np.maximum(squares - explained, 0) / (prior * scale)
    return learnt * rows.slope * variance / np.maximum(1 - rows.curvature * variance, 1e-12)


def tally(rows: Labels, *scores: HostArray) -> HostArray:
    """Sums: labels, weights, the errors of the best `scores`, and the doubt at each temperature."""
    np = numpy()
    rights = (np.take_along_axis(rows.labels, x.argmax(-1)[..., None], -1)[..., 0] for x in scores)
    errors = min((rows.weight * (1 - right)).sum() for right in rights)
    doubts = (-np.expm1(log_softmax(rows.logits / own).max(-1)) for own in TEMPERATURES)
    totals = np.count_nonzero(rows.weight), rows.weight.sum(), errors
    return np.array([*totals, *((rows.weight * doubt).sum() for doubt in doubts)])


def _matching(sums: HostArray) -> float:
    """The temperature at which the doubt is the error rate, with half an error more."""
    np, (labels, weight, errors, *doubts) = numpy(), sums
    rate, logs = errors / weight + 0.5 / labels, np.log(np.array(doubts) / weight + 1e-300)
    return float(np.exp(np.interp(math.log(rate), logs, np.log(TEMPERATURES))))


def by_ridge_regression(rows: Labels, tangents: Tangents) -> float:
    """The temperature for the least leave-one-out error of kernel ridge regression."""
    np, n = numpy(), len(rows.weight)
    mixes = range(next(iter(tangents.changes.values())).shape[1])
    values, vectors = backend_of(rows.weight).eigh(
        sum(tangents.kernel(k, np.arange(n))[0] for k in mixes)
    )
    flat, scores = rows.labels.reshape(n, -1), []
    along = vectors.T @ (flat - flat.mean(0))
    for ridge in _RIDGES:
        inverse = 1 / (values + ridge * (values.mean() or 1))
        misses = vectors @ (inverse[:, None] * along) / (vectors**2 @ inverse)[:, None]
        scores.append((flat - misses).reshape(rows.labels.shape))
    return _matching(tally(rows, *scores))


def softening(sums: HostArray, by_ridge: float | None, may_sharpen: bool) -> float:
    """The factor by which the logits are too large, from the `tally` of the fallen logits."""
    by_falls = _matching(sums)
    if by_ridge is None:
        return max(1.0, by_falls / _TOO_HIGH_ALONE)
    if may_sharpen and (milder := max(by_falls, by_ridge)) < _CLEARLY_SHARPER:
        return float(milder**_TRUST)
    most, least = (by_falls / factor for factor in _TOO_HIGH)
    least = min(least, by_ridge**2)  # the margins alone never soften
    return float(max(1.0, least, min(_RIDGE_SCALE * by_ridge**_RIDGE_POWER, most)))
