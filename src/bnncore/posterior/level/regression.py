"""A regression's error on unseen rows, as the linearised network's evidence gives it."""

from typing import NamedTuple

from bnncore.backend import backend_of
from bnncore.backend.registry import numpy
from bnncore.curvature.kernel import whitening
from bnncore.posterior.level.sample import Rows
from bnncore.posterior.level.tangents import Tangents
from bnncore.typing import HostArray

MOST_OUTPUTS = 16
_UPDATES = 200
# The excess over the training error is too small where it is a large share of the targets'
# variance, as when noise was learnt, and too large where the kernel's own residuals are smaller.
# The correction was fitted on the networks of benchmarks/zoo.py, outside its reported sets.
_GAIN, _BY_SHARE, _BY_AGREEMENT = 1.8, 0.15, 0.4


class Observed(NamedTuple):
    """One position of each row: `outputs` and `residuals` ``(n, c)``, its `weight` and `copies`.

    `squares` and `targets` ``(n, c)`` and `mean_weight` are means over all of the row's positions.
    """

    outputs: HostArray
    residuals: HostArray
    weight: HostArray
    copies: HostArray
    place: HostArray
    squares: HostArray
    targets: HostArray
    mean_weight: HostArray

    def merged(self, marks: HostArray) -> tuple["Observed", float]:
        """The rows with each set of repeats as one observation, and how often a row recurs.

        Repeats, as in a bootstrap sample, would seem to confirm that there is no noise. Rows of
        equal `marks` whose targets differ are no repeats: they are separate measurements.
        """
        np = numpy()
        _, first, group, counts = np.unique(marks, True, True, True, axis=0)
        differs = np.bincount(group, (self.targets != self.targets[first[group]]).any(1)) > 0
        times = np.where(differs, 1, counts)[group]
        return self._replace(
            weight=self.weight * times,
            copies=self.copies / times,
            place=np.where(times > 1, self.place[first[group]], self.place),
            squares=self.squares * times[:, None],
            mean_weight=self.mean_weight * times,
        ), float(times.mean())

    def relative(self) -> "Observed":
        """The same with weights whose mean is 1, so that an error is that of a typical row."""
        mean = numpy().average(self.mean_weight, weights=self.copies)
        return self._replace(weight=self.weight / mean, squares=self.squares / mean)


def observe(rows: Rows, channels: HostArray) -> tuple[Observed, HostArray]:
    """The rows at one labelled position each, and the directions of some `channels` there."""
    np, seen, (n, t, c) = numpy(), rows.weight > 0, rows.outputs.shape
    counts, each = seen.sum(1), np.arange(n)
    turn = (rows.place * 2**20 % 1 * counts).astype(int)
    position = (seen.cumsum(1) > turn[:, None]).argmax(1)
    directions = np.zeros((n, len(channels), t, c), rows.outputs.dtype)
    directions[each[:, None], np.arange(len(channels)), position[:, None], channels] = 1
    # An output is known only to its rounding, so even a perfect fit has that much error.
    outputs, rounding = rows.outputs.astype(float), np.finfo(rows.outputs.dtype).eps
    squares = rows.weight[..., None] * ((rows.targets - outputs) ** 2 + (rounding * outputs) ** 2)
    return Observed(
        outputs=outputs[each, position],
        residuals=(rows.targets - outputs)[each, position],
        weight=rows.weight[each, position],
        copies=rows.copies * counts,
        place=rows.place,
        squares=squares.sum(1) / counts[:, None],
        targets=(rows.targets * seen[..., None]).sum(1) / counts[:, None],
        mean_weight=rows.weight.sum(1) / counts,
    ), directions


class Evidence(NamedTuple):
    """An output's squared `error` on unseen rows, the `noise` in that, and the prior's multiple."""

    error: float
    noise: float
    prior: float


def estimate(
    rows: Observed, tangents: Tangents, direction: int, channel: int, basis_rows: int
) -> Evidence:
    """Run MacKay's (1992) updates inside the span of some rows' gradients.

    The prior is ``gamma / |P w|^2``, for the part ``P w`` of the weights that lies in the span: the
    rest is mostly their initialisation. The error is that of rows whose own leverage is taken out.
    """
    np, order = numpy(), rows.place.argsort()
    basis, others = order[:basis_rows], order[basis_rows:]
    count = rows.copies.sum()
    misfit, weight = rows.copies @ rows.squares[:, channel], rows.weight
    cross, squares = tangents.kernel(direction, basis)
    phi = cross @ whitening(cross[basis], 1e-10)
    phi, root = phi[:, phi.any(0)], np.sqrt(rows.copies * weight)
    z = tangents.learnt(direction, rows.outputs[:, channel], centred=True)
    if not (misfit > 0 and phi.size and z.any()):  # the weights have learnt nothing of it
        return Evidence(misfit / count, misfit / count, 1.0)
    ops = backend_of(phi)
    values, vectors = ops.eigh(ops.gram(root[:, None] * phi))
    phi, values = phi @ vectors[:, values > 0], values[values > 0]
    energy = np.square((root**2 * z) @ phi / values).sum()
    prior, noise = 1.0, misfit / count
    for _ in range(_UPDATES):
        left = prior * noise / (values + prior * noise)
        prior = max(len(values) - left.sum(), 1) / energy
        noise = misfit / (count - len(values) + left.sum())
    inside = phi**2 @ (1 / (values / noise + prior))
    outside = np.maximum(squares - ops.sum_squares(phi), 0) / prior
    free = np.maximum(1 - weight * inside / noise, 1e-12)
    variances, training = noise + inside / free + outside, misfit / count
    judged = others if 4 * len(others) > len(basis) else order
    # A mean of variances would follow the few rows that lie far from all others.
    excess = max(np.sqrt(variances[judged]).mean() ** 2 - training, 0)
    z = z + rows.residuals[:, channel]
    misses = (z - phi @ ((root**2 * z) @ phi / (values + prior * noise))) / free
    agreement = np.clip((weight * misses**2 / variances)[judged].mean(), 0.1, 3)
    share = excess / (rows.targets[:, channel].var() + training + excess)
    error = training + excess * _GAIN * share**_BY_SHARE * agreement**_BY_AGREEMENT
    return Evidence(float(error), min(noise, error), prior)


def for_all_outputs(rows: Observed, channels: HostArray, errors: HostArray) -> HostArray:
    """Every output's error, from those of some `channels`.

    The others get the excess over the training error of channels that are fitted as closely.
    """
    np = numpy()
    training = np.average(rows.squares, axis=0, weights=rows.copies)
    spread = rows.targets.var(0) + training
    share = np.divide(training, spread, out=np.zeros_like(spread), where=spread > 0)
    known = channels[order := share[channels].argsort()]
    excess = (errors[order] - training[known]) / np.where(spread > 0, spread, 1)[known]
    found = training + spread * np.interp(share, share[known], excess)
    found[channels] = errors
    return np.where(found > 0, found, found[found > 0].min() if found.any() else 0)
