"""The one call that fits the model of any framework."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypedDict, Unpack, cast

from bnncore.curvature.choice import StructureLike
from bnncore.errors import InvalidValueError
from bnncore.likelihoods.choice import LikelihoodLike, find_likelihood
from bnncore.networks.calling import NotRowsError
from bnncore.networks.defaults import fit_heads, fit_with
from bnncore.networks.fitting import Settings, first_inputs
from bnncore.networks.laplace import NetworkLaplace
from bnncore.networks.readout import Readout
from bnncore.networks.stream import Stream
from bnncore.networks.tap import Tap
from bnncore.networks.whole import WholeBatches
from bnncore.posterior.matrices import PriorLike
from bnncore.predictions.labels import IGNORED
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
        from an estimate of the error on unseen rows. For named outputs, it is a dict by name.
    rank
        The rank of the structure ``"lowrank"``, by default 50.
    output_samples
        Propagate this many random directions per row in place of every output.
    rng
        A seed (by default 0) or a generator, for those directions and for the low-rank sketch.
    progress
        False hides the progress bar, which a terminal shows after two seconds.
    unpack
        A function from a batch to ``(inputs, targets)``, or to those and ``sample_weight``. It is
        kept for every later loader, but not in a file.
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
    noise_variance: ArrayLike[Array] | Mapping[str, ArrayLike[Array]] | None
    rank: int
    output_samples: int | None
    rng: Rng
    progress: bool
    unpack: Callable[[Any], object] | None
    class_axis: int | None
    ignore_index: int | None
    class_weight: Sequence[float] | Array | None
    shift_labels: bool | None
    output_position: int | Literal["last"] | None
    output_classes: Sequence[int] | Array | None


def read_options(tap: Tap, likelihood: Any, options: Mapping[str, Any]) -> Settings:
    """The fit's settings. The `tap` gets those options that say how to read its outputs."""
    known = list(FitOptions.__annotations__)
    if unknown := [name for name in options if name not in known]:
        raise TypeError(f"A fit has no option {unknown[0]!r}. It has {', '.join(known)}.")
    options = dict(options)
    tap._unpack = options.pop("unpack", None)
    if not (tap._unpack is None or callable(tap._unpack)):
        raise InvalidValueError(f"unpack must be a function, not {type(tap._unpack).__name__}.")
    own = {name: x for name, x in options.items() if name in Settings.__annotations__}
    readout = Readout.of(**{name: x for name, x in options.items() if name not in own})
    if isinstance(likelihood, Mapping):
        if vars(replace(readout, ignore_index=IGNORED)) != vars(Readout.of()):
            raise InvalidValueError(
                "Of the options on outputs and labels, named outputs take only ignore_index."
            )
        if not (likelihood and all(isinstance(name, str) for name in likelihood)):
            raise InvalidValueError(
                f"likelihood needs the outputs' names as keys, not {list(likelihood)}."
            )
        readout = replace(readout, heads=tuple(likelihood))
    tap.readout = replace(readout, whole=isinstance(tap, WholeBatches))
    return Settings(cast(Any, likelihood), **own)


def _members(settings: Any) -> list[Settings]:
    """The settings of each named output. One number is the noise of every regression."""
    given, noise = settings.likelihood, settings.noise_variance
    if not isinstance(noise, Mapping):
        regressions = [k for k, own in given.items() if find_likelihood(own)._level == "noise"]
        noise = dict.fromkeys(regressions or given, noise)
    if strange := [name for name in noise if name not in given]:
        raise InvalidValueError(f"noise_variance has {strange}, but the outputs are {list(given)}.")
    return [Settings(own, noise_variance=noise.get(name)) for name, own in given.items()]


def fit_model(
    taps: Iterable[Tap], batches: Iterable[object], likelihood: Any, options: Mapping[str, Any]
) -> NetworkLaplace[Any]:
    """Fit with the first of some `taps` of a model that can read the batches."""
    stream = Stream(batches)
    for tap in taps:
        settings, failure = read_options(tap, likelihood, options), None
        try:
            with tap.evaluating():
                first_inputs(tap, stream)
            break
        except NotRowsError as error:
            failure = error
    if failure is not None:
        raise failure
    if tap.readout.heads:
        return fit_heads(tap, settings, stream, _members(settings))
    return fit_with(tap, settings, stream)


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
    return fit_model([tap], batches, likelihood, options)
