"""A torch module, as the core's `Tap`."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bnn_adapters.torch import survey
from bnn_adapters.torch.guard import Guard
from bnn_adapters.torch.inputs import map_tensors, named_tensors, run_model
from bnn_adapters.torch.models import switched
from bnn_adapters.torch.primitives import widened
from bnn_adapters.torch.recorder import Recorder, Use, gradients, reached
from bnncore.backend import Array, backend_of
from bnncore.errors import InvalidValueError
from bnncore.laplace.jacobian import Dense, Direct, Factored, Jacobian
from bnncore.laplace.tap import Linearization, Part, Tap
from bnncore.linalg import with_ones


class TorchTap(Tap):
    """Linear maps and norms give their Jacobians from one batched pass. Any other use of a
    parameter is differentiated a row at a time."""

    def __init__(
        self, model: nn.Module, subset: Any, trainable: Collection[str] | None = None
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InvalidValueError(f"model must be an nn.Module, not {type(model).__name__}.")
        parameters = dict(model.named_parameters())
        if not parameters:
            raise InvalidValueError("model has no parameters.")
        self._model, self._subset, self._like = model, subset, next(iter(parameters.values()))
        self._trainable = trainable or [name for name, p in parameters.items() if p.requires_grad]
        self._guard = Guard(model)
        self._chosen: dict[str, Tensor] = {}
        self._watched: dict[str, Tensor] = {}
        self._layouts: dict[tuple[Any, Any], bool] = {}

    def state(self) -> Mapping[str, Array]:
        items = (*self._model.named_parameters(), *self._model.named_buffers())
        return {name: x.detach() for name, x in items}

    def require_unchanged(self, thorough: bool = False) -> None:
        self._guard.check(
            None if thorough else {name for part in self.parts for name in part.parameters}
        )

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        # Loading a state_dict may have put new objects in the parameters' places.
        current = dict(self._model.named_parameters())
        self._like = next(iter(current.values()))
        self._chosen = {name: current[name] for name in self._chosen}
        self._watched = {name: current[name] for name in self._watched}
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            switched(self._model.modules(), "training", False),
        ):
            yield

    def tracks(self, inputs: Any) -> bool:
        return torch.is_grad_enabled() and any(
            x.requires_grad for x in named_tensors(inputs).values()
        )

    def convert(self, value: Any, name: str) -> Any:
        if isinstance(value, Mapping):
            return {
                key: self.convert(item, name)
                if hasattr(item, "shape") or isinstance(item, Mapping)
                else item
                for key, item in value.items()
            }
        if (
            isinstance(value, tuple | list)
            and value
            and all(_is_argument(item, value) for item in value)
        ):
            return tuple(self.convert(item, name) for item in value)
        if not isinstance(value, Tensor):
            ops = backend_of(value)
            value = torch.tensor(ops.to_host(ops.plain(value, name)).copy())
        dtype = self._like.dtype if value.is_floating_point() and name in ("x", "inputs") else None
        return value.to(self._like.device, dtype, copy=value.is_inference())

    def leaves(self, inputs: Any) -> Mapping[str, Array]:
        return named_tensors(inputs)

    def take(self, inputs: Any, rows: slice | list[int]) -> Any:
        count = _count(inputs)
        return map_tensors(lambda x: x[rows] if x.ndim and len(x) == count else x, inputs)

    def _run(self, inputs: Any, watched: Mapping[str, Tensor]) -> tuple[Tensor, Recorder]:
        chosen = {id(p) for p in self._chosen.values()}
        others = [p for p in self._model.parameters() if id(p) not in chosen]
        inputs = map_tensors(torch.clone, inputs)  # a first activation may work in place
        with (
            switched(others, "requires_grad", False),  # no graph through what is held fixed
            switched(self._chosen.values(), "requires_grad", True),
            Recorder(watched) as recorder,
        ):
            return run_model(self._model, inputs), recorder

    def prepare(self, inputs: Any) -> None:
        if self._chosen:
            return
        rows = survey.PROBE_ROWS
        probe = map_tensors(
            Tensor.detach, self.take(inputs, [row % _count(inputs) for row in range(rows)])
        )
        parameters = dict(self._model.named_parameters())
        with Recorder({}):
            names = survey.choose(
                self._model, self._subset, map_tensors(torch.clone, probe), self._trainable
            )
        self._chosen = {name: parameters[name] for name in names}
        try:
            self._survey(probe)
        except BaseException:
            self._chosen = {}
            raise

    def _survey(self, probe: Any) -> None:
        outputs, recorder = self._run(probe, self._chosen)
        uses, elsewhere = recorder.uses, reached(outputs, self._chosen)
        self.settle(survey.parts_of(self._chosen, uses, elsewhere))
        self._watched = {name: p for name, p in self._chosen.items() if name not in elsewhere}
        if outputs.shape[:1] != (survey.PROBE_ROWS,):
            return  # the core reports it
        fewer, _ = self._run(self.take(probe, slice(0, -1)), {})
        if (
            fewer.shape == outputs[:-1].shape
            and (fewer - outputs[:-1]).abs().max() > 0.02 * outputs.abs().max()
        ):
            raise InvalidValueError(
                "A row's outputs depend on the other rows in its batch, or on chance, even in eval "
                "mode (BatchNorm without running statistics, say), so it has no Jacobian of "
                "its own."
            )
        if elsewhere:
            outputs, recorder = self._run(probe, self._watched)
            uses = recorder.uses
        elif self._direct(outputs, uses) is not None:
            return
        self._layouts = survey.find_layouts(outputs, uses)
        self.row_cost = sum(use.inputs().numel() for use in uses) // survey.PROBE_ROWS
        self.output_cost = sum(use.term.numel() for use in uses) // survey.PROBE_ROWS
        self.output_cost += sum(part.size for part in self.parts if part.kind == "other")

    def _direct(self, outputs: Tensor, uses: list[Use]) -> Direct | None:
        """The Jacobian, if the outputs are those of the only layer, untouched."""
        if len(uses) != 1 or len(self.parts) != 1 or self.parts[0].kind == "other":
            return None
        (use,), own = uses, uses[0].output
        squeezed = outputs._base is own and (*outputs.shape, 1) == own.shape and outputs.ndim == 1
        if use.channel != -1 or own._version != use.version or not (outputs is own or squeezed):
            return None
        a = use.inputs()[:, None, :]
        return Direct(with_ones(a) if len(self.parts[0].parameters) == 2 else a, use.features)

    def linearize(self, inputs: Any, differentiable: bool) -> Linearization | None:
        inputs = inputs if differentiable else map_tensors(Tensor.detach, inputs)
        outputs, recorder = self._run(inputs, self._watched)
        uses, elsewhere, rows = recorder.uses, reached(outputs, self._chosen), _count(inputs)
        direct, layouts = None if elsewhere else self._direct(outputs, uses), self._layouts
        if direct is None and rows > 1:
            if recorder.rearranged and outputs.shape[:1] == (
                rows,
            ):  # the probe's order may not hold
                layouts = survey.find_layouts(outputs, uses)
            if any((use.weight, use.bias) not in layouts or use.positions % rows for use in uses):
                return None
        by_row = [part for part in self.parts if not set(part.parameters).isdisjoint(elsewhere)]

        def split(index: int, x: Tensor) -> Tensor:
            return survey.split_rows(
                x, rows, layouts.get((uses[index].weight, uses[index].bias), False)
            )

        @functools.cache
        def a(index: int) -> Tensor:
            with torch.set_grad_enabled(differentiable):
                x = split(index, uses[index].inputs()[None])[:, 0]
            return x if differentiable else x.detach()

        def pullback(directions: Tensor) -> dict[str, Jacobian]:
            found = gradients(outputs, [use.term for use in uses], directions, differentiable)
            g = [
                split(index, use.by_position(x))
                for index, (use, x) in enumerate(zip(uses, found, strict=True))
            ]
            slow = self._row_by_row(by_row, inputs, directions, differentiable)
            blank = directions.new_zeros(directions.shape[:2])
            return {
                part.name: slow.get(part.name) or _jacobian(part, uses, a, g, blank)
                for part in self.parts
            }

        if direct is not None and not differentiable:
            direct = Direct(direct.a.detach(), direct.outputs)
        return Linearization(outputs if differentiable else outputs.detach(), pullback, direct)

    def _row_by_row(
        self, parts: list[Part], inputs: Any, directions: Tensor, differentiable: bool
    ) -> dict[str, Jacobian]:
        if not parts:
            return {}
        names = [name for part in parts for name in part.parameters]
        rows: dict[str, list[Tensor]] = {part.name: [] for part in parts}
        with switched(self._chosen.values(), "requires_grad", True):
            for row in range(len(directions)):
                outputs, _ = self._run(self.take(inputs, slice(row, row + 1)), {})
                own = directions[row : row + 1]
                found = gradients(
                    outputs.reshape(own[:, 0].shape),
                    [self._chosen[name] for name in names],
                    own,
                    differentiable,
                )
                named = dict(zip(names, found, strict=True))
                for part in parts:
                    rows[part.name].append(
                        widened(part.pack([named[name] for name in part.parameters]))
                    )
        return {name: Dense(torch.stack(own)) for name, own in rows.items()}


def _is_argument(item: Any, container: Any) -> bool:
    """Whether an item is one of the model's arguments, and not a row of a table."""
    return isinstance(item, Tensor) or (
        isinstance(container, tuple) and getattr(item, "ndim", 0) > 0
    )


def _count(inputs: Any) -> int:
    return next(len(x) for x in named_tensors(inputs).values() if x.ndim)


def _jacobian(part: Part, uses: list[Use], a: Any, g: list[Tensor], blank: Tensor) -> Jacobian:
    """A part's Jacobian from its uses. `blank` is zeros of shape ``(n, k)``."""
    name, shape = part.parameters[0], part.shapes[0]
    as_weight = [index for index, use in enumerate(uses) if use.weight == name]
    if part.kind == "other":
        total = blank[..., None].expand(-1, -1, part.size)
        for index in as_weight:
            own = (
                Factored(a(index), g[index]).dense()
                if uses[index].is_map
                else (g[index] * a(index)[:, None]).sum(2)
            )
            total = total + own
        return Dense(
            sum((x.sum(2) for use, x in zip(uses, g, strict=True) if use.bias == name), total)
        )
    if not as_weight:  # a layer that these rows did not reach
        return Factored(
            blank.new_zeros(len(blank), 0, part.size // shape[0]),
            blank.new_zeros(*blank.shape, 0, shape[0]),
        )
    inputs, outputs = a(as_weight[0]), g[as_weight[0]]
    if len(as_weight) > 1:
        inputs, outputs = (
            torch.cat([a(i) for i in as_weight], 1),
            torch.cat([g[i] for i in as_weight], 2),
        )
    return Factored(with_ones(inputs) if len(part.parameters) == 2 else inputs, outputs)
