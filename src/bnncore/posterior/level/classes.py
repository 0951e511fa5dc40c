"""How overconfident a classifier is on unseen rows, by leaving each training row out.

Training pushes each row's logits along its residual. The kernel of those directions says how far
back they would fall without that row, by one Newton step. The temperature that best suits the
fallen logits is then the one that held-out rows would choose.
"""

import math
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
_ALIGNED = 0.25  # a cosine that rows reach only if the weights were trained on them
# One Newton step at fixed features falls short, and no run of rows shows that errors never come.
_STEP, _MORE_ERRORS = 1.5, 3
# The best temperature for those logits is then too high, which harms more than one too low.
_TRUST, _DOUBT, _CLEARLY_SHARPER = 0.7, 0.33, 0.85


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


def losses(rows: Labels, copies: HostArray, fall: HostArray) -> HostArray:
    """For each of the `TEMPERATURES`: the fallen logits' loss, that of even labels, and a count."""
    np, weight = numpy(), rows.weight * copies[:, None]
    logits = rows.logits - _STEP * fall[:, None, None] * rows.shift
    labels, count = (rows.labels, class_shares(rows.logits)), copies @ (rows.weight > 0).sum(1)
    logs = (log_softmax(logits / own) for own in TEMPERATURES)
    return np.transpose(
        [[*(-(weight * expected_log(y, x)).sum() for y in labels), count] for x in logs]
    )


def softening(sums: HostArray, may_sharpen: bool) -> float:
    """The temperature that the plain network needs, from the sum of all `losses`."""
    own, even, count = sums
    best = least_loss(own + even * _MORE_ERRORS / count)[1]
    if may_sharpen and best < _CLEARLY_SHARPER:
        return float(best**_TRUST)
    return max(1.0, math.exp(_TRUST * math.log(best) - _DOUBT))
