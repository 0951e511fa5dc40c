"""A torch module, as the core's `Tap`."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bnn_adapters.torch import survey
from bnn_adapters.torch.forward import Forward, Layouts
from bnn_adapters.torch.graph import is_squashed
from bnn_adapters.torch.guard import Guard
from bnn_adapters.torch.inputs import as_tensors, map_tensors, named_tensors, require_module
from bnn_adapters.torch.primitives import widened
from bnn_adapters.torch.runner import Runner, detached
from bnncore.backend import Array
from bnncore.errors import InvalidValueError, ShapeError, warn
from bnncore.jacobians.base import Jacobian
from bnncore.jacobians.factored import stack_rows
from bnncore.networks import checks
from bnncore.networks.tap import Linearization, Part, Tap

_PROBE_ROWS = 3


def _random_state(device: torch.device) -> Tensor:
    on_cpu = device.type == "cpu"
    return (
        torch.get_rng_state() if on_cpu else torch.get_device_module(device).get_rng_state(device)
    )


class TorchTap(Tap):
    """Linear maps and norms give their Jacobians from one batched pass, which is checked.

    Any other use of a parameter, and any batch that fails the check, goes a row at a time.
    """

    def __init__(
        self, model: nn.Module, subset: Any, trainable: Collection[str] | None = None
    ) -> None:
        parameters = dict(require_module(model).named_parameters())
        if not parameters:
            raise InvalidValueError("model has no parameters.")
        self._model, self._subset, self._runner = model, subset, Runner(model)
        self._trainable = trainable or [name for name, p in parameters.items() if p.requires_grad]
        self._guard = Guard(self._runner)
        # What the checks have shown so far.
        self._explained: set[int] = set()
        self._independent: set[tuple[int, int]] = set()
        self._layouts: dict[Any, Layouts] = {}

    def state(self) -> Mapping[str, Array]:
        items = (*self._model.named_parameters(), *self._model.named_buffers())
        return {name: x.detach() for name, x in items}

    def require_unchanged(self, thorough: bool = False) -> None:
        self._guard.check(None if thorough else set(self.parameter_names))

    def evaluating(self) -> contextlib.AbstractContextManager[Any]:
        return self._runner.evaluating()

    def tracks(self, inputs: Any) -> bool:
        return torch.is_grad_enabled() and any(
            x.requires_grad for x in named_tensors(inputs).values()
        )

    def convert(self, value: Any, name: str) -> Any:
        return as_tensors(value, name, self._runner.like)

    def copy(self, value: Any) -> Any:
        return map_tensors(torch.clone, value)

    def leaves(self, inputs: Any) -> Mapping[str, Array]:
        return named_tensors(inputs)

    def take(self, inputs: Any, rows: slice | list[int]) -> Any:
        return self._runner.take(inputs, rows)

    def outputs(self, inputs: Any) -> Array:
        return widened(self._runner.run(inputs, False).outputs.detach())

    def prepare(self, inputs: Any) -> None:
        runner = self._runner
        if runner.chosen:
            return
        # In their order, which a packed sequence needs.
        rows = sorted(row % self.count_rows(inputs) for row in range(_PROBE_ROWS))
        probe = map_tensors(detached, self.take(inputs, rows))
        buffers = [(x, x.clone()) for x in self._model.buffers()]
        try:
            # A model in half precision may need that of its inputs, or be harmed by it.
            runner.narrows = runner.like.itemsize < 4 and not runner.accepts(probe)
            names = survey.choose(
                self._model, self._subset, runner.arguments(probe), self._trainable
            )
            runner.choose(names)
            self._survey(probe)
        except BaseException as error:
            runner.choose(())
            sliced = isinstance(error, RuntimeError | IndexError) and runner.accepts(inputs)
            for x, before in buffers:  # a model that ignores eval mode has updated them
                x.data = before
            if sliced:
                raise ShapeError(
                    f"The model fails on {_PROBE_ROWS} rows of a batch that it takes whole: {error}"
                    " It must take any number of rows. What differs by row must be a tensor with "
                    "the rows on its first axis, and no other tensor may have that length there."
                ) from error
            raise

    def _survey(self, probe: Any) -> None:
        runner = self._runner
        run = runner.run(probe, True)
        self._guard.remember(run)
        runner.unwatched |= run.elsewhere
        parts = self.parts or tuple(survey.parts_of(runner.chosen, run.uses, runner.unwatched))
        if run.direct(parts) is None:
            self._report_ungraphed(run)
            directions = torch.ones_like(widened(run.outputs))[:, None].cumsum(-1).sin()
            singly = [Part.other(name, p) for name, p in runner.chosen.items()]
            self._examine(run, directions, run.output_gradients(directions), singly)
            parts = self.parts or tuple(survey.parts_of(runner.chosen, run.uses, runner.unwatched))
            uses = [use for use in run.uses if {use.weight, use.bias} - {None, *runner.unwatched}]
            self.row_cost = sum(use.inputs().numel() for use in uses) // _PROBE_ROWS
            self.output_cost = sum(use.term.numel() for use in uses) // _PROBE_ROWS
            self.output_cost += run.outputs[0].numel()
            self.output_cost += sum(part.size for part in parts if part.kind == "other")
        self.parts = parts
        self._require_independent(run)

    def _report_ungraphed(self, run: Forward) -> None:
        names, advice = run.without_gradient(), "Take torch.no_grad() out of the model's forward"
        if not run.outputs.requires_grad and (names or run.uses):
            raise InvalidValueError(
                f"The model's outputs have no gradient in {list(self._runner.chosen)}, so every "
                f"variance would be 0. {advice}, and do not detach its outputs."
            )
        if names:
            warn(
                f"The model uses {names} only with gradients off, so they add no variance. "
                f"{advice}, or leave them out of subset."
            )

    def _require_independent(self, run: Forward) -> None:
        """Compare the first and last row with a batch of their own, once for each batch size.

        Where the model merges its rows, which other data may make matter, compare all rows.
        """
        if run.transformed:
            return
        if run.merges_rows:
            for rows in (list(range(start, run.rows, 2)) for start in (0, 1)):
                rows = rows * 2 if len(rows) == 1 else rows
                apart = self.outputs(self.take(run.inputs, rows))
                if apart.shape[1:] == run.outputs.shape[1:]:
                    self._compare(run, rows, apart)
        if (run.calls, run.rows) in self._independent:
            return
        rows = [0, run.rows - 1] if run.rows > 2 else [0, 0, run.rows - 1]
        apart = self.outputs(self.take(run.inputs, rows))
        if apart.shape[1:] != run.outputs.shape[1:]:  # it pads to its longest row
            rows = [*range(run.rows), run.rows - 1]
            apart = self.outputs(self.take(run.inputs, rows))
        if self._compare(run, rows, apart) or run.rows == 1:
            self._independent.add((run.calls, run.rows))

    def _compare(self, run: Forward, rows: list[int], apart: Tensor) -> bool:
        if run.transformed:
            return False
        outputs, apart = (widened(x.detach()) for x in (run.outputs, apart))
        return checks.require_independent(self, run.inputs, outputs, rows, apart, run.epsilon)

    def linearize(self, inputs: Any, differentiable: bool) -> Linearization:
        before = _random_state(self._runner.like.device)
        run = self._runner.run(inputs, True, differentiable)
        if not torch.equal(before, _random_state(self._runner.like.device)):
            # Some models draw numbers that they use only in training.
            first, second = self.outputs(inputs), self.outputs(inputs)
            if not torch.allclose(first, second, rtol=4 * run.epsilon, atol=0, equal_nan=True):
                raise checks.chance_error()
        self._require_independent(run)
        shapes = tuple(x.shape for x in named_tensors(inputs).values())
        key = run.calls, shapes, tuple(use.term.shape for use in run.uses)
        # Only the verdicts on earlier runs count, so that all outputs of this one are tested.
        known = None if key not in self._layouts or run.looks_at_data else self._layouts[key]
        failed = False

        def pullback(directions: Tensor) -> dict[str, Jacobian]:
            nonlocal failed
            if not failed:
                g = run.output_gradients(directions)
                layouts, thorough = known, False
                if known is None:
                    layouts, thorough = self._examine(run, directions, g, self.parts)
                if layouts is not None:
                    self._layouts |= {key: layouts} if thorough else {}
                    return self._jacobians(run, directions, g, layouts)
            failed = True
            self._layouts.pop(key, None)
            return self._row_by_row(run, self.parts, directions, True)

        outputs = run.outputs if differentiable else run.outputs.detach()
        direct = run.direct(self.parts)
        return Linearization(outputs, pullback, direct, run.epsilon, is_squashed(run.outputs))

    def _slow(self, run: Forward, part: Part) -> bool:
        return any(
            name in self._runner.unwatched or name in run.elsewhere for name in part.parameters
        )

    def _examine(
        self, run: Forward, directions: Tensor, g: list[Tensor], parts: Collection[Part]
    ) -> tuple[Layouts | None, bool]:
        """`Forward.examine`, which tests the weights' uses once for each sequence of calls."""
        new = run.calls not in self._explained and not run.transformed
        fast = [part for part in parts if new and not self._slow(run, part)]
        if not run.uses or (run.rows == 1 and not fast):
            return (False,) * len(run.uses), True
        layouts, unseen, thorough = run.examine(directions, g, fast)
        self._runner.unwatched.update(unseen)
        if thorough and new:
            self._explained.add(run.calls)
        return layouts, thorough

    def _jacobians(
        self, run: Forward, directions: Tensor, g: list[Tensor], layouts: Layouts
    ) -> dict[str, Jacobian]:
        slow = [part for part in self.parts if self._slow(run, part)]
        found: dict[str, Jacobian] = {}
        if slow and run.rows == 1:
            found = run.by_autograd(slow, directions)
        elif slow:
            found = self._row_by_row(run, slow, directions, False)
        blank = directions.new_zeros(directions.shape[:2])
        return {p.name: found.get(p.name) or run.factored(p, g, layouts, blank) for p in self.parts}

    def _row_by_row(
        self, run: Forward, parts: Collection[Part], directions: Tensor, watch: bool
    ) -> dict[str, Jacobian]:
        """The slow, exact way. Without `watch`, the Jacobians are autograd's own."""
        found, outputs, numbers = [], [], torch.arange(run.rows, device=directions.device)
        for row in range(run.rows):
            own, alone = directions[row : row + 1], None
            with contextlib.suppress(RuntimeError, IndexError, ValueError):
                inputs = self.take(run.inputs, slice(row, row + 1))
                alone = self._runner.run(inputs, watch, run.differentiable)
            if alone is None or alone.outputs.shape[1:] != run.outputs.shape[1:]:
                # The model fails on one row, or pads it less: pick the row out of the whole batch.
                mask = (numbers == row).reshape(-1, *[1] * (directions.ndim - 1))
                found.append(run.by_autograd(list(parts), directions * mask))
                outputs.append(run.outputs[row : row + 1].detach())
                continue
            if watch:
                g = alone.output_gradients(own)
                self._examine(alone, own, g, parts)
                found.append(self._jacobians(alone, own, g, (False,) * len(g)))
            else:
                found.append(alone.by_autograd(list(parts), own))
            outputs.append(alone.outputs.detach())
        self._compare(run, list(range(run.rows)), torch.cat(outputs))
        return {part.name: stack_rows([own[part.name] for own in found]) for part in parts}
