"""The Laplace posterior of a trained torch model."""

from collections.abc import Iterable, Sequence
from typing import Literal

from torch import Tensor, distributed, nn

from bnn_adapters.torch.density import Density, LogDensity
from bnn_adapters.torch.distributed import fit_shards
from bnn_adapters.torch.tap import TorchTap
from bnncore import DetachedLaplace, NetworkLaplace
from bnncore.curvature.choice import StructureLike
from bnncore.extend import Array
from bnncore.jacobians.rulebook import Rules
from bnncore.likelihoods.choice import LikelihoodLike
from bnncore.networks.defaults import fit_with
from bnncore.networks.fitting import Settings
from bnncore.networks.laplace import require_detached
from bnncore.networks.readout import Readout
from bnncore.networks.stream import Stream
from bnncore.posterior.prior import PriorLike, WeightsLike


def fit_laplace(
    model: nn.Module,
    loader: Iterable[object],
    *,
    likelihood: LikelihoodLike | Density,
    structure: StructureLike | None = None,
    subset: str | Sequence[str] = "last_layer",
    prior_precision: PriorLike[Tensor] | None = None,
    prior_mean: WeightsLike[Tensor] = 0.0,
    noise_variance: float | Sequence[float] | Array | None = None,
    rank: int = 50,
    output_samples: int | None = None,
    rng: object = 0,
    progress: bool = True,
    group: "distributed.ProcessGroup | None" = None,
    rules: Rules = (),
    class_axis: int | None = None,
    ignore_index: int | None = -100,
    class_weight: Sequence[float] | Array | None = None,
    shift_labels: bool | None = None,
    output_position: int | Literal["last"] | None = None,
    output_classes: Sequence[int] | Array | None = None,
) -> NetworkLaplace[Tensor]:
    """Fit a Laplace posterior, with the Gauss-Newton matrix summed over the examples.

    A private copy of the model is evaluated in eval mode. The model itself is never touched.

    Parameters
    ----------
    model
        The trained model. It maps inputs with ``n`` rows to outputs ``(n, ...)``.
    loader
        Batches ``(inputs, targets)`` or ``(inputs, targets, sample_weight)``, or dicts with the
        targets under ``"labels"``. A ``sample_weight`` is by row, or by position.
    likelihood
        ``"regression"``, ``"classification"``, ``"binary"``, ``"poisson"``, ``"student_t"`` or
        ``"heteroscedastic"``; an object from `bnncore.likelihoods`; or a function for `LogDensity`.
    structure
        ``"kron"``, ``"ekfac"``, ``"diag"``, ``"full"``, ``"qr"``, ``"lowrank"`` or ``"kernel"``,
        or a `~bnncore.extend.Structure`. A mapping gives one for each name of a module or a
        parameter, and for the rest under ``"*"``. The default is ``"kron"``, but ``"full"`` or
        ``"ekfac"`` for a last layer whose positions or calls make one output together.
    subset
        ``"last_layer"`` (each that is the last to touch some output), ``"all"``, or names of
        modules or parameters. Frozen parameters are left out.
    prior_precision
        One number, a dict with one number per layer, or an earlier posterior's ``precision``. By
        default it is chosen, and for classes a temperature with it. ``print`` shows what was.
    prior_mean
        One number, a flat vector in the order of the posterior's ``mean``, or a mapping from
        parameter names to arrays, such as a ``state_dict``.
    noise_variance
        For regression, one number or one per output, ``(c,)``. By default each output's is chosen,
        from an estimate of the error on unseen rows.
    rank
        The rank of the structure ``"lowrank"``.
    output_samples
        Propagate this many random directions per row in place of every output.
    rng
        A seed or a generator, for those directions and for the low-rank sketch.
    progress
        Show a progress bar once the fit has taken two seconds.
    group
        A ``torch.distributed`` group, such as ``torch.distributed.group.WORLD``. Each rank then
        gives its own shard, and all get the same posterior.
    rules
        Further `~bnncore.extend.LayerRule` objects, which are tried before the built-in ones.
    class_axis
        The axis of the outputs that holds the classes, such as 1 for a segmentation. Results keep
        the model's layout. The default is the last axis, unless the labels also fit another.
    ignore_index
        The label of padding, which adds nothing. With None, every label must be a class.
    class_weight
        One weight per class, as in ``torch.nn.CrossEntropyLoss``. For ``"binary"``, two.
    shift_labels
        Whether each position predicts the next position's label. By default the model's own loss
        decides. If it has none, labels that equal the input tokens need this argument.
    output_position, output_classes
        Keep only one position of outputs ``(n, t, c)``, and only some classes. ``"last"`` is each
        row's last token by its ``attention_mask``. Labels are then indices into `output_classes`.

    Returns
    -------
    The posterior, which keeps a reference to the model.

    Examples
    --------
    >>> import torch
    >>> model, x, y = nn.Linear(3, 2), torch.randn(20, 3), torch.randn(20, 2)
    >>> fit_laplace(model, [(x, y)], likelihood="regression").predict(x[:5]).variance.shape
    torch.Size([5, 2])
    """

    def read() -> tuple[TorchTap, Settings]:
        tap = TorchTap(model, subset, rules=rules)
        tap.readout = Readout.of(
            class_axis, ignore_index, class_weight, shift_labels, output_position, output_classes
        )
        given = prior_precision, noise_variance, rank, output_samples, rng, progress, prior_mean
        return tap, Settings(LogDensity.wrap(likelihood), structure, *given)

    if group is None:
        return fit_with(*read(), Stream(loader))
    return fit_shards(model, read, loader, group)


def attach(
    saved: DetachedLaplace, model: nn.Module, *, rules: Rules = ()
) -> NetworkLaplace[Tensor]:
    """Join a loaded posterior to its model again.

    Parameters
    ----------
    saved
        What `bnncore.load` gave.
    model
        The model. It is refused if its weights differ from those that the posterior was fitted at.
    rules
        The layer rules of the fit. Without them, predictions are the same but slower.

    Returns
    -------
    The posterior, ready to predict.
    """
    names = require_detached(saved).parameter_names
    return saved.attached(TorchTap(model, names, [*names, *saved.dormant], rules))
