"""How overconfident a classifier is on unseen rows, by leaving each training row out.

Training pushes each row's logits along its residual. The kernel of those directions says how far
back they would fall without that row, by one Newton step. The temperature that best suits the
fallen logits is then the one that held-out rows would choose.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from bnncore.backend import backend_of
from bnncore.backend.registry import numpy
from bnncore.likelihoods.classes import class_shares, expected_log, outcomes, precise_residuals
from bnncore.likelihoods.temperature import TEMPERATURES, least_loss
from bnncore.maths.cholesky import solve_from_factor
from bnncore.maths.special import log_softmax
from bnncore.posterior.level.sample import Rows
from bnncore.posterior.level.tangents import Tangents
from bnncore.typing import HostArray

_RESOLVED = 1e-3  # of the mean eigenvalue: weaker directions do not count as learnt
# The estimate is mostly within a factor of two, and too much does more harm than too little.
_TRUST, _DOUBT = 0.85, 0.2
_SHARPER_STEP, _SHARPER_ERRORS, _CLEARLY_SHARPER = 1.5, 4, 0.85


class Margins(NamedTuple):
    """For each row, along its residual: the logits, and the loss's slope and curvature."""

    margin: HostArray
    slope: HostArray
    curvature: HostArray
    copies: HostArray


class Labels(NamedTuple):
    """`logits` and `labels` ``(n, t, c)``, `weight` ``(n, t)``, and the `shift` of a unit margin."""

    logits: HostArray
    labels: HostArray
    weight: HostArray
    shift: HostArray


def observe(rows: Rows, binary: bool) -> tuple[Margins, Labels, HostArray]:
    """The rows' margins and labels, and each one's direction ``(n, 1, t, c)`` in the outputs."""
    np, (n, _, c) = numpy(), rows.outputs.shape
    logits, labels, weight = rows.outputs.astype(float), rows.targets.astype(float), rows.weight
    if binary:
        logits = np.stack([0 * logits, logits], axis=-1).reshape(n, -1, 2)
        labels, weight = outcomes(labels, True).reshape(n, -1, 2), weight.repeat(c, axis=1)
    elif labels.shape[-1] == 1:
        labels = (labels == np.arange(c)).astype(float)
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
    pull = max(force @ kernel @ force, 1e-9 * force**2 @ squares)  # it may cancel to rounding
    energy = z @ solve_from_factor(lower, z[:, None])[:, 0]
    by_length = math.sqrt(pull / energy)
    prior = math.sqrt(by_length * max(force @ z / energy, by_length / 16))
    root = np.sqrt(rows.copies * rows.curvature / scale)
    lower = ops.cholesky(root[:, None] * kernel * root, np.asarray(prior))
    explained = ops.sum_squares(ops.solve_triangular(lower, root[:, None] * kernel).T)
    variance = np.maximum(squares - explained, 0) / (prior * scale)
    return rows.slope * variance / np.maximum(1 - rows.curvature * variance, 1e-12)


def losses(rows: Labels, copies: HostArray, fall: HostArray) -> HostArray:
    """The sums that `softening` takes, with a column for each of the `TEMPERATURES`."""
    np, weight = numpy(), rows.weight * copies[:, None]

    def at(step: float, temperatures: Sequence[float], *labels: HostArray) -> HostArray:
        logits = rows.logits - step * fall[:, None, None] * rows.shift
        logs = (log_softmax(logits / own) for own in temperatures)
        return np.transpose([[-(weight * expected_log(y, x)).sum() for y in labels] for x in logs])

    cautious = at(_SHARPER_STEP, TEMPERATURES, rows.labels, class_shares(rows.logits))
    plain = at(1, TEMPERATURES, rows.labels)[0], at(0, [1], rows.labels)[0], weight.sum()
    return np.stack(np.broadcast_arrays(*plain, *cautious))


def softening(sums: HostArray, rows: int, may_sharpen: bool) -> tuple[float, float, float]:
    """The temperature that the plain network needs, and its loss on training and on unseen rows.

    It is below 1 only if that also holds for longer falls and a few more errors.
    """
    left_out, training, count, cautious, uniform = sums
    means = float(training[0] / count[0]), float(left_out[TEMPERATURES.index(1)] / count[0])
    if (best := least_loss(left_out)[1]) >= 1:
        return max(1.0, math.exp(_TRUST * math.log(best) - _DOUBT)), *means
    best = least_loss(cautious + uniform * _SHARPER_ERRORS / rows)[1]
    return best if may_sharpen and best < _CLEARLY_SHARPER else 1.0, *means
