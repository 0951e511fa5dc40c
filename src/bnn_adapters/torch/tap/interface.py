"""A torch module, as the core's `Tap`."""

import contextlib
import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo

from bnn_adapters.torch.inputs import (
    DEVICE_ERRORS,
    as_tensors,
    call_model,
    is_opaque,
    is_passive,
    map_tensors,
    named_tensors,
    require_module,
    takes_labels,
)
from bnn_adapters.torch.primitives import fixed_draws, widened
from bnn_adapters.torch.tap.choosing import Choosing
from bnn_adapters.torch.tap.derivatives import Derivatives
from bnn_adapters.torch.tap.forward import SMALL_PASS, Forward
from bnn_adapters.torch.tap.guard import Guard
from bnn_adapters.torch.tap.orders import KnownOrders, RowOrders
from bnn_adapters.torch.tap.runner import Runner, detached
from bnn_adapters.torch.tap.survey import by_any_name
from bnncore import InvalidValueError, ShapeError
from bnncore.backend.memory import capacity
from bnncore.backend.pickles import stored
from bnncore.extend import (
    Array,
    Jacobian,
    Linearization,
    ParameterOrder,
    Part,
    RuleBook,
    backend_of,
    require_independent,
    require_repeatable,
)
from bnncore.jacobians.factored import DirectJacobian
from bnncore.jacobians.stacking import stack_rows
from bnncore.networks.calling import NotRowsError
from bnncore.networks.witness import Evaluation, Function
from bnncore.rules.book import Rules
from bnncore.typing import HostArray

T = TypeVar("T")
_uncompiled = _disable_dynamo(lambda function: function())
_PROBE_ROWS = 3
_USE_A_MODULE = (
    "predict checks the model as it runs, so it cannot be traced. Use to_module(laplace)."
)


@stored
class _RowSize(NamedTuple):
    """A row's `shape` in the inputs, its `entries` in a whole pass, and its `outputs`."""

    shape: torch.Size
    entries: int
    outputs: int


def on_host(x: Tensor) -> HostArray:
    return backend_of(x).to_host(widened(x.to_dense()))


def _like(x: HostArray, like: Tensor) -> Tensor:
    return torch.as_tensor(x, dtype=like.dtype, device=like.device)


def _lists_edges(x: Tensor, rows: int) -> bool:
    """Whether `x` is pairs of row numbers. A trial on fewer rows would end a GPU's context."""
    is_pairs = x.ndim == 2 and len(x) == 2 and x.dtype in (torch.int32, torch.int64)
    return is_pairs and rows > 2 and bool((x < rows).all())


def _random_state(device: torch.device) -> Tensor:
    on_cpu = device.type == "cpu"
    return (
        torch.get_rng_state() if on_cpu else torch.get_device_module(device).get_rng_state(device)
    )


class TorchTap(Choosing):
    """Layers, products and broadcasts give their Jacobians from one batched pass, which is checked.

    Any other use of a parameter, and any batch that fails the check, goes a row at a time.

    Parameters
    ----------
    model, subset, rules
        As in `fit_laplace`.
    trainable
        The names of the parameters that may be chosen. The default is those that are not frozen.
    """

    _row: _RowSize | None = None  # if batches may be joined
    _confirmed: frozenset[int] = frozenset()  # the passes under which the witness has agreed

    def __init__(
        self,
        model: nn.Module,
        subset: object,
        trainable: Collection[str] | None = None,
        rules: Rules = (),
    ) -> None:
        parameters = dict(require_module(model).named_parameters())
        if not any(p.is_floating_point() for p in parameters.values()):
            raise InvalidValueError("model has no parameters.")
        self._model, self._subset, self._guard = model, subset, Guard(model)
        self._trainable = trainable or [name for name, p in parameters.items() if p.requires_grad]
        self._start(Runner(model, RuleBook(rules)))

    def _start(self, runner: Runner) -> None:
        self._runner, self._derivatives = runner, Derivatives(runner)
        # What the checks have shown so far.
        self._explained: set[int] = set()
        self._independent: set[tuple[int, int]] = set()
        self._known = KnownOrders()

    def state(self) -> Mapping[str, Tensor]:
        items = (*self._model.named_parameters(), *self._model.named_buffers())
        return {name: x.detach() for name, x in items}

    def aliases(self) -> Mapping[str, Sequence[str]]:
        names: dict[str, list[str]] = {}
        for alias, name in by_any_name(self._model).items():
            names.setdefault(name, []).append(alias)
        return names

    def require_unchanged(self, thorough: bool = False) -> None:
        self._guard.check(None if thorough else set(self.parameter_names))

    def _eagerly(self, function: Callable[[], T]) -> T:
        if torch.compiler.is_dynamo_compiling():
            torch._dynamo.graph_break(msg=_USE_A_MODULE)
            return cast("T", _uncompiled(function))
        if torch.compiler.is_exporting() or torch._C._is_tracing():
            raise InvalidValueError(_USE_A_MODULE)
        return function()

    def converted(self, convert: Callable[[Array], Array]) -> "TorchTap":
        if not self._guard.has_moved():
            return self
        tap = copy.copy(self)
        tap._guard = self._guard.moved()
        tap._start(self._runner.anew())
        return tap

    def evaluating(self) -> contextlib.AbstractContextManager[object]:
        self._runner.heads = self.readout.heads
        return self._runner.evaluating()

    def tracks(self, inputs: object) -> bool:
        return torch.is_grad_enabled() and any(
            x.requires_grad for x in named_tensors(inputs).values()
        )

    def convert(self, value: object, name: str) -> object:
        return as_tensors(value, name, self._runner.like)

    def copy(self, value: object) -> object:
        return map_tensors(lambda x: x.detach().clone(), value)

    def rows_at_once(self, batches: object, inputs: object, outputs: int) -> int:
        row, shape = self._row, getattr(inputs, "shape", None)
        if not (row and shape and shape[1:] == row.shape and is_passive(batches)):
            return 0
        if self._runner.unwatched:  # rows may go one at a time, each with the whole batch's pass
            return 0
        gradients = min(outputs, row.outputs) * max(row.entries, self.output_cost)
        cost = self.row_cost + row.entries + (gradients if self.output_cost else 0)
        cost += 3 * row.shape.numel()  # the inputs are joined, and the model and a use get copies
        return min(SMALL_PASS, capacity(cast(Array, self._runner.like))) // cost

    def leaves(self, inputs: object) -> Mapping[str, Tensor]:
        return named_tensors(inputs)

    def count_rows(self, inputs: object) -> int:
        items = inputs if isinstance(inputs, tuple) else [inputs]
        if isinstance(inputs, Mapping) and not named_tensors(inputs):
            items = list(inputs.values())
        if odd := [type(x).__name__ for x in items if not isinstance(x, Tensor) and is_opaque(x)]:
            raise NotRowsError(f"The inputs hold a {odd[0]}, which cannot be cut into rows.")
        return super().count_rows(inputs)

    def take(self, inputs: object, rows: slice | list[int]) -> object:
        return self._runner.take(inputs, rows)

    def outputs(self, inputs: object) -> Tensor:
        return widened(self._runner.run(inputs, False).outputs.detach())

    def _few_of(self, inputs: object) -> object:
        return self.copy(super()._few_of(inputs))

    def _weight_names(self) -> list[str]:
        return [name for name, p in self._model.named_parameters() if p.is_floating_point()]

    def _trainable_sizes(self) -> dict[str, int]:
        return {name: p.numel() for name, p in self._model.named_parameters() if p.requires_grad}

    def _over_all(self) -> "TorchTap":
        tap = TorchTap(self._model, "all")
        tap.readout = self.readout
        tap._start(self._runner.anew())
        return tap

    def _goes_by_row(self) -> bool:
        return bool(self._runner.unwatched) or self._known.has_failures()

    def _function(self, inputs: object) -> Function | None:
        self._runner.adapt(inputs)
        parameters = dict(self._model.named_parameters())

        def function(values: Mapping[str, HostArray]) -> Evaluation:
            moved = {name: _like(x, parameters[name]) for name, x in values.items()}
            run = self._runner.run(inputs, False, values=moved)

            def gradient(direction: HostArray) -> dict[str, HostArray]:
                found = run.gradient(_like(direction, run.outputs))
                return {name: on_host(x) for name, x in found.items()}

            return Evaluation(on_host(run.outputs), gradient, run.epsilon)

        return function if backend_of(self._runner.like).readable(self._runner.like) else None

    def _result(self, inputs: object) -> object:
        with torch.no_grad():
            return call_model(self._runner.copy(()).model, self._runner.arguments(inputs))

    def _takes_labels(self) -> bool:
        return takes_labels(self._model)

    def _attempt(self, inputs: object) -> tuple[Tensor | None, float | None]:
        return self._runner.attempt(inputs)

    def prepare(self, inputs: object) -> None:
        runner = self._runner
        if runner.chosen:
            return
        count, given = self.count_rows(inputs), named_tensors(inputs)
        if any(_lists_edges(x, count) for x in given.values()):
            raise NotRowsError("The inputs list a graph's edges, so they cannot be cut into rows.")
        # The rows stay in their order, which a packed sequence needs.
        rows = sorted(row % count for row in range(_PROBE_ROWS))
        try:
            probe = map_tensors(detached, self.take(inputs, rows))
            runner.adapt(probe)
            if self.parts:
                self._measure(probe, self.parameter_names)
            else:
                self._choose(probe, inputs)
        except BaseException as error:
            runner.chosen = ()
            if isinstance(error, DEVICE_ERRORS):
                raise
            pools = isinstance(error, ShapeError) and len(given) > 1
            if (pools or isinstance(error, RuntimeError | IndexError)) and runner.accepts(inputs):
                raise NotRowsError(
                    f"The model fails on {_PROBE_ROWS} rows of a batch that it takes whole: {error}"
                    " It must take any number of rows. What differs by row must be a tensor with "
                    "the rows on its first axis, and no other tensor may have that length there."
                ) from error
            raise

    def _measure(self, probe: object, names: Sequence[str]) -> Forward:
        runner, old = self._runner, set(self.parameter_names)
        runner.chosen = names
        run = runner.run(probe, True)
        runner.unwatched |= run.elsewhere
        runner.indirect |= run.layers.indirect

        def found() -> tuple[Part, ...]:
            new = run.layers.parts(runner.unwatched) if len(old) < len(names) else ()
            parts = *self.parts, *(part for part in new if old.isdisjoint(part.parameters))
            return (
                tuple(sorted(parts, key=lambda p: names.index(p.parameters[0]))) if new else parts
            )

        parts = found()
        if self._direct(run, parts) is None:
            directions = torch.ones_like(widened(run.outputs))[:, None].cumsum(-1).sin()
            singly = [Part.other(name, run.trail.parameters[name].data) for name in names]
            gradients = run.output_gradients(directions)
            orders, _ = self._examine(run, directions, gradients, singly)
            if orders is not None:  # a wrong rule shows now, before any part counts on its factors
                doubtful = [part for part in parts if run.untrusted_rule(part)]
                self._by_rules(run, doubtful, directions, gradients, orders)
            parts = found()
            uses = [use for use in run.uses if {x.name for x in use.sources} - runner.unwatched]
            inputs = (use.inputs() for use in uses if use.weight)
            self.row_cost = sum(x.numel() for x in inputs) // run.rows
            self.output_cost = sum(use.term.numel() for use in uses) // run.rows
            self.output_cost += run.outputs[0].numel() + run.layers.shared_size
            self.output_cost += sum(part.size for part in parts if part.kind == "other")
        if (
            run.entries
            and isinstance(probe, Tensor)
            and run.outputs.ndim < 3
            and not run.merges_rows
        ):
            entries = run.entries // run.rows + 1
            self._row = _RowSize(probe.shape[1:], entries, run.outputs[0].numel())
        self.parts = parts
        self._require_independent(run)
        return run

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
        return require_independent(self, run.inputs, outputs, rows, apart, run.epsilon)

    def linearize(self, inputs: object, differentiable: bool) -> Linearization:
        before = _random_state(self._runner.like.device)
        run = self._runner.run(inputs, True, differentiable)
        if not torch.equal(before, _random_state(self._runner.like.device)):
            # Some models draw numbers that they use only in training.
            require_repeatable(self, inputs, run.epsilon)
        if self._witness and not run.transformed:
            signature = hash((run.calls, run.trail.signature()))
            if signature not in self._confirmed and self._confirmed_now():
                self._confirmed |= {signature}
        self._require_chosen(run)
        self._require_independent(run)
        given = [length for x in named_tensors(inputs).values() for length in x.shape]
        key = run.calls, run.rows, given.count(run.rows), len(run.uses)
        lengths = *given, *run.lengths, *(length for use in run.uses for length in use.term.shape)
        # Only the verdicts on earlier runs count, so that all outputs of this one are tested.
        known = self._known.find(key, lengths)
        known = None if known is None or run.looks_at_data else known
        failed = False

        def pullback(directions: Tensor) -> dict[str, Jacobian]:
            nonlocal failed
            if not failed:
                gradients = run.output_gradients(directions)
                orders, thorough = known, False
                if known is None:
                    orders, thorough = self._examine(run, directions, gradients, self.parts)
                if orders is not None:
                    if thorough:
                        self._known.add(key, lengths, orders)
                    return self._jacobians(run, directions, gradients, orders)
            failed = True
            self._known.add(key, lengths, None)
            return self._row_by_row(run, self.parts, directions, True)

        outputs = run.outputs if differentiable else run.outputs.detach()
        direct = self._direct(run, self.parts)
        axis = run.feature_axis if direct and outputs.ndim > 2 else None
        return Linearization(outputs, pullback, direct, run.epsilon, False, run, axis)

    def times(self, linear: Linearization, vectors: Array) -> Array:
        run: Forward = linear.saved
        changes = None
        if not run.transformed:  # no shortcut can be tested there
            order = ParameterOrder.of(self)
            changes = self._derivatives.times(run, order, cast(Tensor, vectors))
        return super().times(linear, vectors) if changes is None else changes

    def transpose_times(self, linear: Linearization, directions: Array) -> Array:
        run: Forward = linear.saved
        if run.transformed:
            return super().transpose_times(linear, directions)
        own = cast(Tensor, directions)
        return run.transpose_times(self.parts, own, own.requires_grad).to(own.dtype)

    def _slow(self, run: Forward, part: Part) -> bool:
        """Whether a part needs autograd's own Jacobian."""
        if run.transformed and run.untrusted_rule(part):  # the rule cannot be tested there
            return True
        if run.transformed and self._runner.indirect.intersection(part.parameters):
            return True
        return any(n in self._runner.unwatched or n in run.elsewhere for n in part.parameters)

    def _direct(self, run: Forward, parts: Sequence[Part]) -> DirectJacobian | None:
        """The Jacobian, if the outputs are those of the only layer and its rule is right."""
        if not run.is_direct(parts) or self._slow(run, parts[0]):
            return None
        if run.untrusted_rule(parts[0]):
            directions = fixed_draws(*run.outputs.shape).to(widened(run.outputs))[:, None]
            gradients = run.output_gradients(directions)
            if not self._by_rules(run, parts, directions, gradients, (False,)):
                return None
        return run.direct(parts[0])

    def _examine(
        self, run: Forward, directions: Tensor, gradients: list[Tensor], parts: Collection[Part]
    ) -> tuple[RowOrders | None, bool]:
        """Find the orders of the rows, and say whether every row was put to the test.

        The uses that have a built-in rule are tested too, once for each sequence of calls.
        """
        new = run.calls not in self._explained and not run.transformed
        fast = [p for p in parts if new and not (self._slow(run, p) or run.untrusted_rule(p))]
        if not run.uses or (run.rows == 1 and not fast):
            return (False,) * len(run.uses), True
        orders, unseen, thorough = run.examine(directions, gradients, fast)
        self._runner.unwatched.update(unseen)
        if thorough and new:
            self._explained.add(run.calls)
        return orders, thorough

    def _by_rules(
        self,
        run: Forward,
        parts: Collection[Part],
        directions: Tensor,
        gradients: list[Tensor],
        orders: RowOrders,
    ) -> dict[str, Jacobian]:
        """The Jacobians of those parts for which the rules hold.

        A rule that is not built in could be wrong for only some data, so it is tested each time.
        """
        zeros = directions.new_zeros(directions.shape[:2])
        fast = [part for part in parts if not self._slow(run, part)]
        found = run.by_rules(fast, gradients, orders, zeros)
        doubtful = {part: match for part in fast if (match := run.untrusted_rule(part))}
        # The others are tested again, since a huge wrong Jacobian raises the scale of rounding.
        while doubtful and (failed := run.unexplained(doubtful, found, directions)):
            for part in failed:
                self._runner.unwatched.update(part.parameters)
                del found[part.name]
                doubtful.pop(part).warn_unexplained(part.parameters)
        return found

    def _jacobians(
        self, run: Forward, directions: Tensor, gradients: list[Tensor], orders: RowOrders
    ) -> dict[str, Jacobian]:
        found = self._by_rules(run, self.parts, directions, gradients, orders)
        slow = [part for part in self.parts if part.name not in found]
        if slow and run.rows == 1:
            found |= run.by_autograd(slow, directions)
        elif slow:
            found |= self._row_by_row(run, slow, directions, False)
        return {part.name: found[part.name] for part in self.parts}

    def _row_by_row(
        self, run: Forward, parts: Collection[Part], directions: Tensor, watch: bool
    ) -> dict[str, Jacobian]:
        """Take the slow, exact way. Without `watch`, the Jacobians are autograd's own."""
        found, outputs, numbers = [], [], torch.arange(run.rows, device=directions.device)
        for row in range(run.rows):
            own, alone = directions[row : row + 1], None
            with contextlib.suppress(RuntimeError, IndexError, ValueError):
                inputs = self.take(run.inputs, slice(row, row + 1))
                alone = self._runner.run(inputs, watch, run.differentiable)
            if alone is None or alone.outputs.shape[1:] != run.outputs.shape[1:]:
                # The model fails on one row, or pads it less: pick the row out of the whole batch.
                mask = (numbers == row).reshape(-1, *[1] * (directions.ndim - 1))
                found.append(run.by_autograd(parts, directions * mask))
                outputs.append(run.outputs[row : row + 1].detach())
                continue
            if watch:
                gradients = alone.output_gradients(own)
                self._examine(alone, own, gradients, parts)
                found.append(self._jacobians(alone, own, gradients, (False,) * len(gradients)))
            else:
                found.append(alone.by_autograd(parts, own))
            outputs.append(alone.outputs.detach())
        self._compare(run, list(range(run.rows)), torch.cat(outputs))
        return {part.name: stack_rows([own[part.name] for own in found]) for part in parts}
