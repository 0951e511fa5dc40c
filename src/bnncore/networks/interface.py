"""The one call that fits the model of any framework."""

from collections.abc import Iterable, Sequence
from typing import Literal

from bnncore.curvature.choice import StructureLike
from bnncore.likelihoods.choice import LikelihoodLike
from bnncore.networks.defaults import fit_with
from bnncore.networks.fitting import Settings
from bnncore.networks.laplace import NetworkLaplace
from bnncore.networks.readout import Readout
from bnncore.networks.stream import Stream
from bnncore.networks.tap import Tap
from bnncore.posterior.prior import PriorLike, WeightsLike
from bnncore.typing import A, Array, ArrayLike, Rng


def fit_tap(
    tap: Tap,
    batches: Iterable[object],
    *,
    likelihood: LikelihoodLike,
    structure: StructureLike | None = None,
    prior_precision: PriorLike[A] | None = None,
    prior_mean: WeightsLike[A] = 0.0,
    noise_variance: ArrayLike[A] | None = None,
    rank: int = 50,
    output_samples: int | None = None,
    rng: Rng = 0,
    progress: bool = True,
    class_axis: int | None = None,
    ignore_index: int | None = -100,
    class_weight: Sequence[float] | Array | None = None,
    shift_labels: bool | None = None,
    output_position: int | Literal["last"] | None = None,
    output_classes: Sequence[int] | Array | None = None,
) -> NetworkLaplace[A]:
    """Fit a Laplace posterior to the model of any framework, given a `Tap` for it.

    Parameters
    ----------
    tap
        The model, seen through the parameters that the posterior is to cover.
    batches
        Tuples ``(inputs, targets)`` or ``(inputs, targets, sample_weight)``, or dicts with the
        targets under ``"labels"``.
    likelihood, structure, rank
        As for `bnncore.Summary.of`.
    prior_precision, prior_mean, noise_variance
        As for `NetworkLaplace.with_prior`. A precision or a noise that is not given is chosen, from
        an estimate of the error on unseen rows.
    output_samples
        Propagate this many random directions per row in place of every output.
    rng
        The source of those directions, and of a low-rank sketch.
    progress
        Show a progress bar once the fit has taken two seconds.
    class_axis
        The axis of the outputs that holds the classes, such as 1 for a segmentation. Results keep
        the model's layout. The default is the last axis, unless the labels also fit another.
    ignore_index
        The label of padding, which adds nothing. With None, every label must be a class.
    class_weight
        One weight per class, as in ``torch.nn.CrossEntropyLoss``. For ``"binary"``, two.
    shift_labels
        Whether each position predicts the next position's label. It must be given if the labels
        equal the input tokens, unless a built-in tap can tell from the model's own loss.
    output_position, output_classes
        Keep only one position of outputs ``(n, t, c)``, and only some classes. ``"last"`` is each
        row's last token by its ``attention_mask``. Labels are then indices into `output_classes`.

    Returns
    -------
    The posterior, with the Gauss-Newton matrix summed over the examples.
    """
    tap.readout = Readout.of(
        class_axis, ignore_index, class_weight, shift_labels, output_position, output_classes
    )
    given = prior_precision, noise_variance, rank, output_samples, rng, progress, prior_mean
    return fit_with(tap, Settings(likelihood, structure, *given), Stream(batches))
