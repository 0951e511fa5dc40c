"""Functions that are drawn from the posterior of a linearised network."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, cast

from bnncore.backend import backend_of
from bnncore.backend.memory import reserve
from bnncore.backend.pickles import stored
from bnncore.errors import ShapeError
from bnncore.likelihoods.heads import Heads
from bnncore.maths.axes import move_axis
from bnncore.maths.linalg import concat
from bnncore.networks.passes import OUTPUTS_AT_ONCE, explain, runs
from bnncore.networks.stream import RESERVED_KEYS, TARGET_KEYS, model_inputs
from bnncore.networks.tap import Tap
from bnncore.networks.witness import Witness
from bnncore.posterior.approximation import LaplaceApproximation
from bnncore.typing import A, Array, Rng


def read_inputs(tap: Tap, x: object) -> object:
    """One batch of new inputs as the tap takes them. The tap must be `evaluating`."""
    labels = None
    if isinstance(x, Mapping):
        labels = next((x[key] for key in TARGET_KEYS if key in x), None)
        x = {k: v for k, v in x.items() if k not in RESERVED_KEYS or k in tap.readout.inputs}
    inputs = model_inputs(tap, tap.convert(x, "x"), labels)
    if tap.count_rows(inputs) == 0:
        raise ShapeError("x has no rows.")
    tap.prepare(inputs)
    if tap._witness is None and not tap.readout.whole:  # its file had none
        tap._witness = Witness.taken(tap, tap._few_of(inputs))
    return inputs


@stored
@dataclass(frozen=True, eq=False)
class NetworkFunctions(Generic[A]):
    """The functions ``f(x) + J(x) v``, one for each row ``v`` of the `offsets` ``(count, d)``."""

    tap: Tap
    offsets: A
    heads: tuple[tuple[str, slice | int], ...] = ()  # the columns of any named outputs

    @classmethod
    def draw(
        cls, tap: Tap, posterior: LaplaceApproximation[A], count: int, rng: Rng
    ) -> "NetworkFunctions[A]":
        """Draw so many functions from a model's posterior."""
        tap.require_unchanged()
        with tap.evaluating():  # arrays from a framework's inference mode could take no gradient
            offsets, joint = (
                posterior._offsets(count, rng),
                cast(Heads, posterior.summary.likelihood),
            )
        if not tap.readout.heads:
            return cls(tap, offsets)
        triples = zip(joint.names, joint.spans, joint.shapes, strict=True)
        return cls(
            tap, offsets, tuple((k, span if shape else span.start) for k, span, shape in triples)
        )

    def __repr__(self) -> str:
        return f"<{self.offsets.shape[0]} functions drawn from a linearised network>"

    def __call__(self, x: object) -> A:
        """The functions' values ``(count, *outputs.shape)`` at one batch of inputs."""
        tap, count, parts = self.tap, self.offsets.shape[0], list[Array]()
        tap.require_unchanged()
        tracked = tap.tracks(x)
        with tap.evaluating():
            inputs = read_inputs(tap, x)
            for run in runs(tap, inputs, min(count, OUTPUTS_AT_ONCE), tracked):
                if not parts:
                    shape = count, tap.count_rows(inputs), *run.shape[1:]
                    advice = "Draw fewer functions or pass fewer rows"
                    reserve("The functions' values", shape, run.outputs, advice)
                values = run.outputs + run.times(self.offsets)
                parts.append(backend_of(values).xp.reshape(values, (count, *run.shape)))
            values = concat(parts, axis=1)
        if values.ndim > 3:
            values = move_axis(values, -1, 1 + tap.readout.scoring.axis(values.shape[1:]))
        explain(tap, inputs, "The functions' values", values)
        return cast("A", {name: values[..., span] for name, span in self.heads} or values)
