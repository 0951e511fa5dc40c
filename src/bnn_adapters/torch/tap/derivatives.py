"""A model's Jacobian times vectors, at a cost that does not grow with the number of outputs.

Forward mode ignores ``no_grad`` and backward hooks, and cannot see into TorchScript. For some
operations, torch also gives a wrong gradient of either quick result. So each is tested against a
plain backward pass before it is used.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from bnn_adapters.torch.inputs import DEVICE_ERRORS, named_tensors, run_model
from bnn_adapters.torch.precision import PLAIN_ATTENTION
from bnn_adapters.torch.primitives import FORWARD_MODE, fixed_draws, widened
from bnn_adapters.torch.tap.forward import Forward
from bnn_adapters.torch.tap.graph import gradients, quiet_loops
from bnn_adapters.torch.tap.recorder import Recorder
from bnn_adapters.torch.tap.runner import Runner
from bnn_adapters.torch.tap.trail import Substitution
from bnncore.backend.memory import CHUNK, chunks
from bnncore.backend.pickles import stored
from bnncore.errors import warn
from bnncore.networks.order import ParameterOrder
from bnncore.networks.part import Part

_MANY_OUTPUTS = 1000


def _forward_mode(runner: Runner, run: Forward, order: ParameterOrder, vectors: Tensor) -> Tensor:
    """One pass for all vectors, in which whatever comes before the chosen layers runs once."""
    trail = runner.copy(())
    chosen = {name: trail.parameters[name].detach() for name in runner.chosen}
    tangents = {name: x.to(chosen[name].dtype) for name, x in order.named(vectors).items()}

    def outputs(parameters: dict[str, Tensor]) -> Tensor:
        by_id = {id(trail.parameters[name]): x for name, x in parameters.items()}
        # With nothing to watch, the recorder only adapts the calls, as it did in `run`.
        with Substitution(by_id, {}), Recorder(trail, (), {}, (), run.rows, differentiates=True):
            return run_model(trail.model, runner.arguments(run.inputs), runner.heads)

    def change(tangent: dict[str, Tensor]) -> Tensor:
        found: Tensor = torch.func.jvp(outputs, (chosen,), ({k: tangent[k] for k in chosen},))[1]
        return found

    with FORWARD_MODE, PLAIN_ATTENTION, quiet_loops():
        changes: Tensor = torch.vmap(change, randomness="same")(tangents)
    return changes.reshape(len(vectors), *run.outputs.shape)


def _backward_twice(runner: Runner, run: Forward, order: ParameterOrder, vectors: Tensor) -> Tensor:
    """``J'u`` is linear in ``u``, so the gradient of ``v'J'u`` in ``u`` is ``J v``."""
    if not run.differentiable:  # its attention may be fused, and then has no second derivative
        with PLAIN_ATTENTION:
            run = runner.run(run.inputs, False)
    u = torch.zeros_like(run.outputs, requires_grad=True)
    (pulled,) = run.transpose_times(order.parts, u[None], True)
    keep = run.differentiable or vectors.requires_grad
    return torch.stack(
        [
            torch.autograd.grad(pulled, u, v.to(pulled), retain_graph=True, create_graph=keep)[0]
            for v in vectors
        ]
    )


def _agree(run: Forward, gap: Tensor, scale: Tensor) -> bool:
    """Whether each `gap` ``(k,)`` is rounding, beside the norm of the terms that it came from."""
    return bool(((gap.abs() <= run.epsilon**0.5 * scale) & scale.isfinite()).all())


def _sum_and_norm(x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Those ``(k,)`` of ``x * weights``, for ``(k, m)`` and ``(1, m)``, a few columns at a time."""
    terms = (x[:, some] * weights[:, some] for some in chunks(x.shape[1], len(x), CHUNK // 4))
    sums, norms = map(torch.stack, zip(*((t.sum(1), t.norm(dim=1)) for t in terms), strict=True))
    return sums.sum(0), norms.norm(dim=0)


def _input_gradient(run: Forward, terms: Tensor) -> Tensor:
    """The gradient ``(1, m)`` in the inputs of a fixed random mix of the sums of `terms`."""
    inputs = [x for x in named_tensors(run.inputs).values() if x.requires_grad]
    mix = fixed_draws(len(terms), 1).to(terms)
    found = gradients(terms.sum(1), inputs, mix, False)
    return torch.cat([widened(x).flatten(1) for x in found], dim=1)


def _is_transpose(run: Forward, parts: Sequence[Part], vectors: Tensor, changes: Tensor) -> bool:
    """Whether ``u'(J v) = (J'u)'v`` for a random ``u``, and also in the inputs' gradient."""
    if run.pulled is None:  # further vectors of this run need no backward pass
        u = fixed_draws(*run.outputs.shape).to(changes)
        run.pulled = u.reshape(1, -1), run.transpose_times(parts, u[None], run.differentiable)
    pairs = (changes.reshape(len(changes), -1), run.pulled[0]), (vectors, run.pulled[1])
    with torch.no_grad():
        (left, left_norm), (right, right_norm) = (_sum_and_norm(*pair) for pair in pairs)
    if not _agree(run, left - right, left_norm + right_norm):
        return False
    if not run.differentiable:
        return True
    left, right = (_input_gradient(run, x * weights) for x, weights in pairs)
    return _agree(run, (left - right).norm(dim=1), left.norm(dim=1) + right.norm(dim=1))


@stored
class Derivatives:
    """The quick ways to ``J v``, and for which sequences of calls each of them has failed."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._failed = runner, set[tuple[int, bool, str]]()

    def times(self, run: Forward, order: ParameterOrder, vectors: Tensor) -> Tensor | None:
        """``J v`` ``(k, n, ...)`` for `vectors` ``(k, d)``, or None if no quick way is right."""
        for way in (_forward_mode, _backward_twice):
            if (key := (run.calls, run.differentiable, way.__name__)) in self._failed:
                continue
            try:
                changes = widened(way(self._runner, run, order, vectors)).to(vectors.dtype)
                if _is_transpose(run, order.parts, vectors, changes):
                    return changes
            except DEVICE_ERRORS:
                raise
            except Exception:  # the model's own code ran, and may object in any way
                pass
            self._failed.add(key)
        if (count := run.outputs[0].numel()) > _MANY_OUTPUTS:
            warn(
                "torch can take neither a forward nor a second derivative of this model, so each "
                f"draw or product takes a backward pass for each of {count:,} outputs per row. "
                "Give the model's autograd.Function a jvp, or choose layers that come after it."
            )
        return None
