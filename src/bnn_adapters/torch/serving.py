"""A posterior as a plain module: the core's own prediction, traced once to torch's operations."""

import contextlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from keyword import iskeyword
from typing import Any

import torch
from torch import Tensor, nn

from bnn_adapters.torch.inputs import run_model, tensors_in
from bnn_adapters.torch.precision import PLAIN_ATTENTION
from bnn_adapters.torch.private import PrivateCopy
from bnn_adapters.torch.tap.interface import TorchTap
from bnn_adapters.torch.tracing import refusal, traced
from bnncore import (
    BnnError,
    ClassPrediction,
    InvalidValueError,
    LayerJacobian,
    NetworkLaplace,
    Prediction,
    stop_gradient,
)
from bnncore.maths.linalg import with_ones
from bnncore.networks.part import Part


def _owner(model: nn.Module, part: Part) -> nn.Module:
    """The layer whose weight, with any bias, is this part."""
    path, _, name = part.parameters[0].rpartition(".")
    layer = model.get_submodule(path)
    is_plain = type(layer) is nn.Linear or (
        type(layer) is nn.Conv2d and layer.groups == 1 and layer.padding_mode == "zeros"
    )
    if not is_plain or name != "weight" or part.kind == "other":
        raise refusal(f"{part.parameters[0]!r} is not the weight of an nn.Linear or nn.Conv2d")
    return layer


def _by_position(layer: Any, x: Tensor) -> Tensor:
    """What the layer's weight multiplies, ``(n, t, in)``."""
    if isinstance(layer, nn.Linear):
        return x.reshape(x.shape[0], -1, x.shape[-1])
    sides = layer.padding
    if isinstance(sides, str):
        x, sides = nn.functional.pad(x, layer._reversed_padding_repeated_twice), 0
    return nn.functional.unfold(x, layer.kernel_size, layer.dilation, sides, layer.stride).mT


def _linearized(
    model: nn.Module, parts: tuple[Part, ...], is_direct: bool, inputs: object
) -> tuple[dict[str, LayerJacobian[Tensor]], Tensor]:
    """The parts' Jacobians, and the outputs."""
    seen: dict[Part, tuple[Tensor, Tensor]] = {}
    rows = tensors_in(inputs)[0].shape[0]

    def watch(part: Part, layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        if part in seen:
            raise refusal(f"the layer of {part.parameters[0]!r} is called twice")
        x = _by_position(layer, tensors_in([args, kwargs])[0].detach())
        if x.shape[0] != rows:
            raise refusal(f"the layer of {part.parameters[0]!r} does not take the rows first")
        is_first = not (is_direct or output.requires_grad)
        output = output.detach().requires_grad_() if is_first else output
        seen[part] = with_ones(x) if len(part.parameters) == 2 else x, output
        return output if is_direct else output.clone()  # an activation may work in place

    with contextlib.ExitStack() as hooks:
        for part in parts:
            hooks.enter_context(
                _owner(model, part).register_forward_hook(
                    partial(watch, part), prepend=True, with_kwargs=True
                )
            )
        outputs = run_model(model, inputs)
    if unseen := [part.parameters[0] for part in parts if part not in seen]:
        raise refusal(f"the layer of {unseen[0]!r} is never called as a module")
    flat = outputs.reshape(rows, -1)
    if is_direct:
        return {parts[0].name: LayerJacobian(seen[parts[0]][0][:, 0])}, outputs.detach()
    ends, count = [seen[part][1] for part in parts], flat.shape[1]
    each = (torch.autograd.grad(flat[:, k].sum(), ends, retain_graph=True) for k in range(count))
    slopes = [torch.stack(own, dim=1) for own in zip(*each, strict=True)]
    jacobians = {}
    for part, g in zip(parts, slopes, strict=True):
        g = g if isinstance(_owner(model, part), nn.Linear) else g.movedim(2, -1)
        a, g = seen[part][0], g.reshape(rows, count, -1, g.shape[-1])
        jacobians[part.name] = LayerJacobian(
            *((a[:, 0], g[:, :, 0]) if a.shape[1] == 1 else (a, g))
        )
    return jacobians, outputs.detach()


def _served(prediction: Prediction[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    is_class = isinstance(prediction, ClassPrediction)
    last = prediction.probs if is_class else prediction.total_variance
    return prediction.mean, prediction.variance, last


class _Example:
    """A batch of inputs, as tensors by the names that the module takes."""

    def __init__(self, given: Any) -> None:
        self._is_named = isinstance(given, Mapping)
        own = given if isinstance(given, tuple) else [given]
        self.tensors: dict[str, Tensor] = dict(
            given if self._is_named else ((f"x{k or ''}", x) for k, x in enumerate(own))
        )
        rows = {x.shape[:1] if isinstance(x, Tensor) else () for x in self.tensors.values()}
        if len(rows) != 1 or () in rows:
            raise refusal("every input must be a tensor with the rows on its first axis")
        if odd := [k for k in self.tensors if not str(k).isidentifier() or iskeyword(k)]:
            raise refusal(f"the key {odd[0]!r} of its inputs cannot name an argument")

    def rows(self, count: int) -> dict[str, Tensor]:
        return {k: x[torch.arange(count) % len(x)].detach() for k, x in self.tensors.items()}

    def as_given(self, *own: Tensor) -> object:
        return dict(zip(self.tensors, own, strict=True)) if self._is_named else own

    def unused_length(self, state: Iterable[Tensor]) -> int:
        """A number of rows that no axis has. The tracer takes axes of equal length for one."""
        taken = {
            k + more for x in (*self.tensors.values(), *state) for k in x.shape for more in (0, 1)
        }
        return next(count for count in itertools.count(7) if count not in taken)


def _require_same(module: nn.Module, batch: _Example, wanted: Sequence[Tensor]) -> None:
    slack = torch.finfo(wanted[1].dtype).eps ** 0.4
    for rows in 1, len(wanted[0]):
        for x, y in zip(module(*batch.rows(rows).values()), wanted, strict=True):
            if not torch.allclose(x, y[:rows], slack, slack * y.abs().max().item()):
                raise refusal("its trace gives other results than the model")


def to_module(laplace: NetworkLaplace[Tensor], example: object = None) -> nn.Module:
    """Make a module that predicts, for ``torch.compile``, ``torch.export`` and ONNX.

    It serves posteriors over ``nn.Linear`` and ``nn.Conv2d`` layers that are each called once, for
    outputs ``(n,)`` or ``(n, c)``. It has its own copy of all weights, checks only shapes, and
    passes no gradient.

    Parameters
    ----------
    laplace
        The posterior.
    example
        A batch of inputs, whose shapes the module takes for any number of rows. By default they are
        those of the fit's first batch.

    Returns
    -------
    A module that takes the inputs' tensors, under their keys if they came in a dict. It returns
    ``(mean, variance, probs)`` for classes, and otherwise ``(mean, variance, total_variance)``.
    """
    tap = getattr(laplace, "_tap", None)
    if not isinstance(tap, TorchTap):
        raise InvalidValueError(
            "to_module needs a posterior of a torch model, with its model attached."
        )
    readout = tap.readout
    if readout.whole or readout.heads or readout.classes or readout.position is not None:
        raise refusal("it takes no graphs, named outputs, output_position or output_classes")
    if example is None and tap._witness is None:
        raise InvalidValueError("This posterior has kept no shapes of inputs. Pass example=.")
    given: Any = tap.convert(
        tap._witness.inputs if example is None and tap._witness else example, "x"
    )
    batch = _Example(given)
    inputs = batch.rows(batch.unused_length(tap.state().values()))
    wanted = _served(laplace.predict(batch.as_given(*inputs.values())))
    if wanted[0].ndim > 2:
        raise refusal(f"its outputs have {wanted[0].ndim} axes")
    with tap.evaluating():
        linear = tap.linearize(given, False)
        model, posterior = (
            PrivateCopy(tap._model).model.requires_grad_(False),
            stop_gradient(laplace.posterior),
        )
        for encoder in (x for x in model.modules() if isinstance(x, nn.TransformerEncoder)):
            encoder.use_nested_tensor = False  # that shortcut reads the mask's values

        def predict(*own: Tensor) -> object:
            both = _linearized(model, tap.parts, linear.direct is not None, batch.as_given(*own))
            found = zip(_served(posterior.predict(*both, check=False)), wanted, strict=True)
            return [x.reshape(x.shape[0], *y.shape[1:]) for x, y in found]

        try:
            with PLAIN_ATTENTION:  # a fused kernel would tie the module to its device
                module = traced(predict, inputs)
        except BnnError:
            raise
        except Exception as error:  # the model's own code ran
            raise refusal(f"torch cannot trace it ({error!r:.200})") from error
        if linear.saved.elsewhere or len(linear.saved.layers.every) != len(tap.parts):
            raise refusal("its layers' weights are used in other ways too")
        _require_same(module, batch, wanted)
    return module
