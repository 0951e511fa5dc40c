"""The boundary of the posterior: the arrays that users hand in become checked runs."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar

from bnncore.backend.inputs import Call, accept, same_shape
from bnncore.backend.records import record
from bnncore.backend.registry import announce_records
from bnncore.errors import ShapeError
from bnncore.jacobians.base import DenseJacobian, Jacobian
from bnncore.jacobians.factored import DirectJacobian, FactoredJacobian
from bnncore.jacobians.root import Root
from bnncore.likelihoods.base import Likelihood
from bnncore.maths.layout import Layers, layer_spans
from bnncore.maths.linalg import concat, with_ones
from bnncore.posterior.run import Jacobians, KnownRun, Labelled
from bnncore.typing import A, A_co, Array, ArrayLike

T = TypeVar("T")
ONLY_LAYER = "weights"


@record(static=("bias",))
class LayerJacobian(Generic[A_co]):
    """The Jacobian of a linear or convolutional layer, as its two factors.

    Its parameters are the weight ``(out, in)`` row by row, each row followed by its bias.

    Parameters
    ----------
    activations
        The layer's input: ``(n, in)``, or ``(n, t, in)`` where it is used at ``t`` positions.
    gradients
        The gradient of each of the model's ``c`` outputs at the layer's output: ``(n, c, out)`` or
        ``(n, c, t, out)``. The axis ``c`` may be left out for one output. None means that the
        layer's outputs are the model's.
    bias
        Whether to append the column of ones for a bias.

    Examples
    --------
    >>> import numpy as np
    >>> from bnncore import Summary
    >>> last_layer = LayerJacobian(np.array([[2.0]]), bias=True)
    >>> Summary.of(last_layer, [0.0], [1.0], structure="kron").curvature[0].matrix().tolist()
    [[4.0, 2.0], [2.0, 1.0]]
    """

    activations: A_co
    gradients: A_co | None = None
    bias: bool = False

    def __post_init__(self) -> None:
        announce_records()  # it may reach a tracer before any array has reached bnncore


JacobianLike: TypeAlias = (
    ArrayLike[A] | LayerJacobian[A] | Mapping[str, ArrayLike[A] | LayerJacobian[A]]
)
"""An array ``(n, d)`` or ``(n, c, d)``, a `LayerJacobian`, or a mapping of those by layer."""


@dataclass(frozen=True)
class Batch(KnownRun):
    """Checked arguments. `outputs` is ``(n, c)``, and `shape` is ``(n,)`` if no ``c`` was given."""

    call: Call[Array]
    sources: dict[str, Array]
    """The Jacobians' arrays as they were given, by the names that errors use."""
    layers: Layers

    def under(self, root: Root) -> Iterator[tuple[Jacobians, Root]]:
        if not root.is_identity:  # scaling would turn an infinity into NaN, and NumPy would warn
            self.require_finite()
        yield self.by_layer, root

    def labelled(
        self, likelihood: Likelihood, name: str, targets: Array | None, weight: Array | None
    ) -> Labelled:
        """The batch with its checked weights and targets, which errors call `name`."""
        if targets is None:
            raise ShapeError(f"{name} is missing.")
        weight = self.row_weights(weight)
        targets = likelihood.check_targets(self.call, name, targets, self.outputs.shape)
        return Labelled(self, targets, weight)

    def gradient(self, slopes: Array) -> Array:
        """``J' slopes`` summed over the rows, ``(d,)``."""
        return concat([own._gradient(slopes) for own in self.by_layer.values()], axis=0)

    def require_finite(self) -> None:
        """Refuse NaN and infinity in the Jacobians."""
        for name, source in self.sources.items():
            self.call.finite(name, source)

    def explain(self, result: Array) -> None:
        """Find the NaN or infinity that a non-finite `result` came from.

        Checking a small result, not the large Jacobian, saves a pass over it.
        """
        call = self.call
        if call.reads(result) and not call.ops.all_finite(result):
            self.require_finite()
            rule = "finite (it overflowed: rescale the Jacobian, or use float64)"
            call.require("The result", result, call.xp.isfinite(result), rule)

    def row_weights(self, weight: Array | None) -> Array | None:
        """The checked ``sample_weight``, ``(n,)``."""
        if weight is None:
            return None
        xp, rows = self.call.xp, self.outputs.shape[:1]
        weight = self.call.non_negative("sample_weight", weight)
        if weight.ndim == 0:
            return xp.broadcast_to(weight, rows)
        return same_shape(xp, "sample_weight", weight, "the rows", rows)


def _dense(label: str, x: Array, size: int | None) -> tuple[Jacobian, bool]:
    if x is not None and x.ndim == 1 and size == 1:
        x = x[:, None]
    if x is None or x.ndim not in (2, 3):
        found = None if x is None else tuple(x.shape)
        raise ShapeError(f"{label} must have shape (n, d) or (n, c, d), but has {found}.")
    return DenseJacobian(x), x.ndim == 2


def _layer(
    label: str, a: Array, g: Array | None, bias: bool, outputs: Array
) -> tuple[Jacobian, bool]:
    if g is None:
        if a.ndim != 2:
            raise ShapeError(
                f"{label} has activations {tuple(a.shape)}, but without gradients they must be "
                "(n, in). Make each position a row."
            )
        count = 1 if outputs.ndim < 2 else outputs.shape[-1]
        return DirectJacobian((with_ones(a) if bias else a)[:, None, :], count), outputs.ndim < 2
    flat, given = g.ndim == a.ndim, (tuple(a.shape), tuple(g.shape))
    if a.ndim in (2, 3) and g.ndim - a.ndim in (0, 1):
        g = g[:, None, ...] if flat else g
        a, g = (a[:, None, :], g[:, :, None, :]) if a.ndim == 2 else (a, g)
        if (a.shape[0], a.shape[1]) == (g.shape[0], g.shape[2]):
            return FactoredJacobian(with_ones(a) if bias else a, g), flat
    raise ShapeError(
        f"{label} has activations {given[0]} and gradients {given[1]}; they must be (n, in) and "
        "(n, c, out), or (n, t, in) and (n, c, t, out)."
    )


def _match(jacobians: dict[str, Jacobian], layers: Layers, named: bool) -> dict[str, Jacobian]:
    """Put the Jacobians in the order of the fitted layers."""
    found = {name: jacobian.shape[2] for name, jacobian in jacobians.items()}
    if found == dict(layers):
        return {name: jacobians[name] for name, _ in layers}
    if named:
        raise ShapeError(
            f"jacobian has the layers and sizes {found}, but must have {dict(layers)}."
        )
    whole = jacobians[ONLY_LAYER]
    if len(layers) == 1:
        return {layers[0][0]: whole}
    array = whole.dense()
    return {name: DenseJacobian(array[..., span]) for name, span in layer_spans(layers).items()}


def _count_weights(weights: Array | None) -> int:
    shape = None if weights is None else tuple(weights.shape)
    if shape is None or len(shape) > 2 or (len(shape) == 2 and 1 not in shape) or 0 in shape:
        raise ShapeError(
            f"weights must be a vector of at least one parameter, not of shape {shape}. A stack "
            "(..., d) needs an array (..., n, d) as its jacobian, and LaplaceApproximation.fit."
        )
    return math.prod(shape)


def read_batch(
    jacobian: JacobianLike[Array],
    outputs_name: str,
    *,
    layers: Layers | None = None,
    like: Array | None = None,
    check: bool = True,
    any_rows: bool = False,
    **named: ArrayLike[Array] | None,
) -> tuple[Batch, dict[str, Array]]:
    """Check a Jacobian against the outputs, and against the fitted `layers` or any ``weights``.

    The outputs are ``named[outputs_name]``. The other named arguments come back as arrays.
    """
    parts = jacobian if isinstance(jacobian, Mapping) else {ONLY_LAYER: jacobian}
    is_mapping = parts is jacobian
    labels, given = {}, {}
    for name, part in parts.items():
        label = labels[name] = f"jacobian[{name!r}]" if is_mapping else "jacobian"
        if not isinstance(part, LayerJacobian):
            given[label] = part
            continue
        given[f"{label}.activations"] = part.activations
        if part.gradients is not None:
            given[f"{label}.gradients"] = part.gradients
    call, converted = accept(check=check, like=like, any_rows=any_rows, **given, **named)
    arrays = dict(zip((*given, *named), converted, strict=True))
    sources = {label: arrays.pop(label) for label in given}
    outputs = arrays[outputs_name]
    if outputs is None or not parts:
        raise ShapeError(f"A batch needs {outputs_name}, and a jacobian of at least one layer.")

    size = _count_weights(arrays["weights"]) if "weights" in arrays else None
    size = size if layers is None else sum(dict(layers).values())
    jacobians, sizes, flat = {}, {}, True
    for name, part in parts.items():
        label = labels[name]
        if isinstance(part, LayerJacobian):
            a, g = sources[f"{label}.activations"], sources.get(f"{label}.gradients")
            jacobians[name], is_flat = _layer(label, a, g, part.bias, outputs)
        else:
            jacobians[name], is_flat = _dense(label, sources[label], size)
        n, c, d = jacobians[name].shape
        sizes[name], flat = d, flat and is_flat
        if c == 0 or d == 0:
            raise ShapeError(f"{label} has {c} outputs and {d} parameters; it needs one of each.")
        if tuple(outputs.shape) not in ((n, c), (n,) if c == 1 else None):
            raise ShapeError(
                f"{outputs_name} has shape {tuple(outputs.shape)}, but {label} has {n} rows and "
                f"{c} output{'s' * (c > 1)}."
            )
    columns = sum(sizes.values())
    if size is not None and size != columns and not (layers and is_mapping):
        raise ShapeError(f"jacobian has {columns} columns, but there are {size} weights.")
    if layers is not None:
        jacobians = _match(jacobians, layers, is_mapping)
    outputs = call.finite(outputs_name, outputs)
    outputs = outputs if outputs.ndim == 2 else outputs[:, None]
    shape = (n,) if flat else (n, c)
    return Batch(outputs, shape, jacobians, call, sources, layers or tuple(sizes.items())), arrays


def iterate(batches: Iterable[T]) -> Iterator[T]:
    """An iterator over the batches."""
    if not hasattr(batches, "__iter__") and not hasattr(batches, "__getitem__"):
        raise ShapeError(f"The loader must be an iterable of batches, not {batches!r:.60}.")
    return iter(batches)


def unpack(batch: object, *names: str) -> list[ArrayLike]:
    """The named items of a batch, and its sample weight or None."""
    if not isinstance(batch, tuple | list) or len(batch) - len(names) not in (0, 1):
        raise ShapeError(
            f"Each batch must be a tuple ({', '.join(names)}), with or without a last "
            f"sample_weight; got {type(batch).__name__}. Put a single batch in a list."
        )
    return [*batch, None][: len(names) + 1]
