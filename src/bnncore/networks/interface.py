"""The one call that fits the model of any framework."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict, Unpack

from bnncore.curvature.choice import StructureLike
from bnncore.likelihoods.choice import LikelihoodLike
from bnncore.networks.defaults import fit_with
from bnncore.networks.fitting import Settings
from bnncore.networks.laplace import NetworkLaplace
from bnncore.networks.readout import Readout
from bnncore.networks.stream import Stream
from bnncore.networks.tap import Tap
from bnncore.posterior.matrices import PriorLike
from bnncore.typing import Array, ArrayLike, Rng


class FitOptions(TypedDict, total=False):
    """The options of ``fit_laplace`` in every framework, and of `fit_tap`.

    Parameters
    ----------
    structure
        ``"kron"``, ``"ekfac"``, ``"diag"``, ``"full"``, ``"qr"``, ``"lowrank"`` or ``"kernel"``,
        or a `~bnncore.extend.Structure`. A mapping gives one for each name of a module or a
        parameter, and for the rest under ``"*"``. The default is ``"kron"``, but ``"full"`` or
        ``"ekfac"`` for a last layer whose positions or calls make one output together.
    prior_precision
        One number, a dict with one number per layer, or an earlier posterior's ``precision``. By
        default it is chosen, and for classes a temperature with it. ``print`` shows what was.
    prior_mean
        One number (by default 0), a flat vector in the order of the posterior's ``mean``, or the
        parameters in the framework's own form: a ``state_dict``, or a pytree.
    noise_variance
        For regression, one number or one per output, ``(c,)``. By default each output's is chosen,
        from an estimate of the error on unseen rows.
    rank
        The rank of the structure ``"lowrank"``, by default 50.
    output_samples
        Propagate this many random directions per row in place of every output.
    rng
        A seed (by default 0) or a generator, for those directions and for the low-rank sketch.
    progress
        False hides the progress bar, which a terminal shows after two seconds.
    class_axis
        The axis of the outputs that holds the classes, such as 1 for a segmentation. Results keep
        the model's layout. The default is the last axis, unless the labels also fit another.
    ignore_index
        The label of padding, by default -100. With None, every label must be a class.
    class_weight
        One weight per class, as in ``torch.nn.CrossEntropyLoss``. For ``"binary"``, two.
    shift_labels
        Whether each position predicts the next position's label. By default a torch model's own
        loss decides. Without one, labels that equal the input tokens need this argument.
    output_position, output_classes
        Keep only one position of outputs ``(n, t, c)``, and only some classes. ``"last"`` is each
        row's last token by its ``attention_mask``. Labels are then indices into `output_classes`.
    """

    structure: StructureLike | None
    prior_precision: PriorLike[Any] | None
    prior_mean: object
    noise_variance: ArrayLike[Array] | None
    rank: int
    output_samples: int | None
    rng: Rng
    progress: bool
    class_axis: int | None
    ignore_index: int | None
    class_weight: Sequence[float] | Array | None
    shift_labels: bool | None
    output_position: int | Literal["last"] | None
    output_classes: Sequence[int] | Array | None


def read_options(tap: Tap, likelihood: LikelihoodLike, options: Mapping[str, Any]) -> Settings:
    """The fit's settings. The `tap` gets those options that say how to read its outputs."""
    known = list(FitOptions.__annotations__)
    if unknown := [name for name in options if name not in known]:
        raise TypeError(f"A fit has no option {unknown[0]!r}. It has {', '.join(known)}.")
    own = {name: x for name, x in options.items() if name in Settings.__annotations__}
    tap.readout = Readout.of(**{name: x for name, x in options.items() if name not in own})
    return Settings(likelihood, **own)


def fit_tap(
    tap: Tap,
    batches: Iterable[object],
    *,
    likelihood: LikelihoodLike,
    **options: Unpack[FitOptions],
) -> NetworkLaplace[Any]:
    """Fit a Laplace posterior to the model of any framework, given a `Tap` for it.

    Parameters
    ----------
    tap
        The model, seen through the parameters that the posterior is to cover.
    batches
        Tuples ``(inputs, targets)`` or ``(inputs, targets, sample_weight)``, or dicts with the
        targets under ``"labels"``.
    likelihood
        As for `bnncore.Summary.of`.
    options
        The structure, the prior and more: see `~bnncore.networks.interface.FitOptions`.

    Returns
    -------
    The posterior, with the Gauss-Newton matrix summed over the examples.
    """
    return fit_with(tap, read_options(tap, likelihood, options), Stream(batches))
