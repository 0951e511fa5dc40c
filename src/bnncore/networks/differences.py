"""Tests of a model as a function of its weights, which do not take autodiff's word for it.

Each moves some weights along a random line, and watches the outputs of a few rows.
"""

import itertools
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from bnncore.backend import backend_of
from bnncore.backend.registry import numpy
from bnncore.errors import InvalidValueError
from bnncore.maths.softmax import probabilities_error
from bnncore.networks.tap import Tap
from bnncore.networks.witness import Function, Witness, few_rows
from bnncore.predictions.labels import Scoring
from bnncore.typing import HostArray

# Steps are relative to the size of each parameter's entries.
_ASIDE = 2.0**-6  # trained weights may sit on a kink, where a difference has no single limit
_FAR, _VERY_FAR = 0.25, 16.0
_WATCHED_CLASSES, _WATCHED_POSITIONS = 512, 16


class _Difference(NamedTuple):
    """The first and second central differences of some terms, and their `gap` to the gradient."""

    gap: float
    slopes: HostArray
    bends: HostArray


class _Probe:
    """A model's `function` at some `values`, with a grid of the outputs that are watched."""

    def __init__(self, tap: Tap, function: Function, values: Mapping[str, HostArray]) -> None:
        self.tap, self.function, self.values = tap, function, values
        self.found, classes = function(values), tap.readout.classes
        shape, self.epsilon = self.found.outputs.shape, self.found.epsilon
        self.axis, self.step = Scoring(tap.readout.class_axis).axis(shape), self.epsilon**0.6
        picks = [
            sorted(set(few_rows(size, _WATCHED_CLASSES if k == self.axis else _WATCHED_POSITIONS)))
            for k, size in enumerate(shape)
        ]
        if classes and max(classes) < (*shape, 0)[self.axis]:
            picks[self.axis] = list(classes)
        self.grid = numpy().ix_(*(own[:size] for own, size in zip(picks, shape, strict=True)))
        self.outputs = self.found.outputs[self.grid].astype(float)
        sizes, self.across = abs(self.outputs), tuple(set(range(len(shape))) - {self.axis})
        self.still: HostArray = numpy().ones_like(sizes, bool).all(self.across)
        """The watched classes that the chosen weights have not been seen to move."""
        self.scale = sizes + (numpy().median(sizes[sizes > 0]) if (sizes > 0).any() else 1)


class _Line:
    """Weights ``w + t a b'`` for random vectors, which cost less to draw than a whole matrix."""

    def __init__(self, probe: _Probe, names: Collection[str], seed: int = 0) -> None:
        np, state, self._probe = numpy(), {**probe.tap.state(), **probe.values}, probe
        normal, self._terms = np.random.default_rng(seed).standard_normal, {}
        for name in names:
            w = (
                state[name]
                if name in probe.values
                else backend_of(state[name]).to_host(state[name])
            )
            w = w if w.itemsize >= 4 else w.astype(np.float32)
            size = math.sqrt(np.vdot(w, w) / max(w.size, 1))
            a = normal(w.shape[:1], w.dtype) * (size if 0 < size < math.inf else 0.1)
            self._terms[name] = w, a, normal(w.shape[1:], w.dtype)

    def values(self, t: float) -> dict[str, HostArray]:
        moved = {k: w + numpy().multiply.outer(t * a, b) for k, (w, a, b) in self._terms.items()}
        return {**self._probe.values, **moved}

    def outputs(self, t: float) -> HostArray:
        """The watched outputs. They are NaN if the model rejects those weights."""
        try:
            return self._probe.function(self.values(t)).outputs[self._probe.grid].astype(float)
        except (ValueError, AssertionError):
            return self._probe.outputs * math.nan

    def change(self, t: float) -> HostArray:
        """How far each watched output moves, on its own scale."""
        return (self.outputs(t) - self._probe.outputs) / self._probe.scale

    def slope(self, gradient: Mapping[str, HostArray]) -> float:
        terms = (
            (gradient[k].reshape(a.size, b.size), a, b) for k, (_, a, b) in self._terms.items()
        )
        return sum(float(a.ravel() @ g @ b.ravel()) for g, a, b in terms)


def _contradict(differences: Mapping[float, _Difference], epsilon: float) -> bool:
    """Whether their gaps are more than rounding, curvature and kinks can explain.

    Those show in a step's bends, and in how its slopes differ from the next step's.
    """
    least, most = 0.0, math.inf
    for h, larger in itertools.pairwise(sorted(differences)):
        gap, slopes, bends = differences[h]
        errors = slopes - differences[larger].slopes, bends
        noise = sum(abs(x.sum()) + numpy().linalg.norm(x) for x in errors)
        if noise <= abs(slopes).sum() / 2:  # otherwise the steps are too long to say anything
            least = max(least, gap - 3 * (noise + epsilon / h))
        most = min(most, gap + 3 * (noise + epsilon / h))
    return bool(0 < least <= most)


def _suspects(start: _Probe, seed: int) -> list[str]:
    """The weights to blame, if differences of ``sum(u * outputs)`` contradict its gradient."""
    np, names, first = numpy(), start.tap.parameter_names, start.step
    probe = _Probe(start.tap, start.function, _Line(start, names, seed).values(_ASIDE))
    if probe.outputs.shape == start.outputs.shape:
        start.still &= (probe.outputs == start.outputs).all(start.across)
    line, norm, differences = (
        _Line(probe, names, seed + 2),
        np.linalg.norm,
        dict[float, _Difference](),
    )
    steps = [first, first / 4, *(h for k in range(1, 20) if (h := first * 4**k) < _FAR)]
    while steps:
        h = steps.pop(0)
        ahead, behind = line.change(h) / (2 * h), line.change(-h) / (2 * h)
        if h == first:  # along the change itself, a missing gradient cannot cancel by chance
            draws = np.random.default_rng(seed).standard_normal(ahead.shape)
            u = (ahead - behind) / (norm(ahead - behind) or 1) + draws / (4 * norm(draws))
            whole = np.zeros_like(probe.found.outputs)
            whole[probe.grid] = u / probe.scale
            claimed = line.slope(gradient := probe.found.gradient(whole))
        allowed = probe.epsilon**0.4 * norm(ahead - behind)
        gap = abs(np.vdot(u, ahead - behind) - claimed) - allowed
        if not gap > 0:  # one step that agrees is enough
            differences.clear()
            break
        differences[h] = _Difference(gap, u * (ahead - behind), u * (ahead + behind))
        if h == first:  # rounding falls as 1 / h, so this is the likeliest step to agree
            likeliest = 2 * h * (1 + gap / allowed)
            steps.sort(key=lambda step: abs(np.log(step / likeliest)))
    stopped = [*(name for name in names if not gradient[name].any()), *probe.tap._unreached]
    if _contradict(differences, probe.epsilon):
        return stopped or names
    # Weights with no gradient at all can be tested alone, even in half precision. If they only
    # make a choice, as a router does, a small step changes nothing.
    line = _Line(probe, stopped, seed)
    if not (stopped and (far := abs(line.change(_FAR)).max()) > probe.epsilon**0.75):
        return []
    near = _FAR * min(8 * probe.epsilon / far, 0.25)  # a smooth change is then just above rounding
    return stopped if abs(line.change(max(near, first))).max() > 0 else []


def _require_gradient(probe: _Probe) -> None:
    if _suspects(probe, 0) and (names := _suspects(probe, 1)):
        raise InvalidValueError(
            f"The model's outputs change with {names[:8]} otherwise than their gradient says, so "
            "the variances would be wrong. Take any detach, no_grad, stop_gradient or custom "
            "gradient out of the way to the outputs, or choose a subset that comes after it."
        )


def _require_variance(probe: _Probe) -> None:
    """Refuse an output that the chosen weights cannot move, unless no weights can."""
    chosen = probe.tap.parameter_names
    others = [name for name in probe.tap._weight_names() if name not in chosen]
    if not (others and probe.still.any()):
        return
    line, still = _Line(probe, chosen), probe.still
    for t in (_FAR, -_FAR, _VERY_FAR, -_VERY_FAR):
        if not (still := still & (line.change(t) == 0).all(probe.across)).any():
            return
    missed = still & (abs(_Line(probe, others).change(_ASIDE)) > 0).any(probe.across)
    if missed.any():
        which = probe.grid[probe.axis].ravel()[missed][:8].tolist() if missed.ndim else [0]
        raise InvalidValueError(
            f"The outputs {which} do not depend on {chosen[:8]}, so their variance would be 0. "
            "Give a subset that has a trainable layer on the way to every output."
        )


def _require_logits(probe: _Probe, binary: bool) -> None:
    """Refuse outputs that no weights can take out of the range of probabilities or their logs."""
    chosen, every = probe.tap.parameter_names, probe.tap._weight_names()
    lines = (_Line(probe, chosen if seed < 4 else every, seed) for seed in range(16))
    ranges = {(-0.01, 1.01), *[(-math.inf, 0)] * binary}
    for x in itertools.chain([probe.outputs], (line.outputs(_VERY_FAR) for line in lines)):
        ranges = {(low, high) for low, high in ranges if not ((x < low) | (x > high)).any()}
        if not ranges:
            return
    raise probabilities_error()


def examine(tap: Tap, inputs: object, takes_logits: bool, binary: bool) -> Witness | None:
    """Test a model on a few rows of these `inputs`, which then become its witness."""
    few = tap._few_of(inputs)
    if (function := tap._function(few)) is None:
        return None
    np, probe = numpy(), _Probe(tap, function, {})
    if probe.outputs.size and np.isfinite(probe.outputs).all():  # else the fit gives the cause
        with np.errstate(all="ignore"):
            if takes_logits:
                _require_logits(probe, binary)
            _require_gradient(probe)
            _require_variance(probe)
    if tap.readout.whole:  # its inputs are the caller's own, which may change
        return None
    return Witness.of(few, probe.found.outputs, probe.epsilon)
