"""Which position a label belongs to: as the model's own loss has it, or as the caller says."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bnncore.backend import backend_of
from bnncore.backend.inputs import accept
from bnncore.backend.registry import numpy
from bnncore.errors import InvalidValueError
from bnncore.maths.special import log_softmax
from bnncore.networks.stream import Batch, has_decoder_inputs, with_labels
from bnncore.networks.tap import Tap
from bnncore.networks.witness import few_rows
from bnncore.predictions.labels import SHIFT_ADVICE, Scored
from bnncore.typing import Array, HostArray


def _is_integral(x: Any, ndim: int) -> bool:
    return getattr(x, "ndim", 0) == ndim and backend_of(x).xp.isdtype(x.dtype, "integral")


def _host(x: Array) -> HostArray:
    return backend_of(x).to_host(x)


def _slack(x: Array) -> float:
    """A bound on relative rounding. Models in float64 often take their loss in float32."""
    return math.sqrt(max(backend_of(x).xp.finfo(x.dtype).eps, 2.0**-23))


def tokens_in(inputs: object, shape: tuple[int, ...]) -> Array | None:
    """The token indices ``(n, t)`` among the inputs, for outputs ``(n, t, c)`` of this `shape`."""
    first: Any = inputs[0] if isinstance(inputs, tuple) else inputs
    if isinstance(inputs, Mapping):
        unmasked = (x for key, x in inputs.items() if "mask" not in str(key))
        first = inputs.get("input_ids", next(unmasked, None))
    return (
        first if len(shape) == 3 and _is_integral(first, 2) and first.shape == shape[:2] else None
    )


def _reproducing(
    logits: Array, labels: HostArray, counts: HostArray, loss: float
) -> tuple[bool, ...]:
    """The values of ``shift_labels`` under which the cross-entropy is nearest to this `loss`."""
    np, logs, gaps = numpy(), _host(log_softmax(accept(logits=logits)[1][0])), {}
    for shift in (False, True):
        own, counted = (x[:, int(shift) :] for x in (labels, counts))
        picked = np.take_along_axis(logs[:, : own.shape[1]], (own * counted)[..., None], -1)
        total, count = -float(picked[counted].sum(dtype=float)), int(counted.sum())
        if math.isnan(loss):  # the mean of no labels
            gaps[shift] = math.inf if count else 0
        else:
            gaps[shift] = min(abs(total / divisor - loss) for divisor in (1, len(own), count or 1))
    slack = _slack(logits) * abs(np.nan_to_num(loss))
    return tuple(k for k, gap in gaps.items() if gap == min(gaps.values()) and gap <= slack)


def ask_model(tap: Tap, batch: Batch) -> None:
    """Find out what a model that takes ``labels`` does with them: in its loss, and as inputs.

    It gets labels of its own choice, but for a very bad first one, so that a shift shows clearly.
    """
    if not (_is_integral(batch.targets, 2) and tap._takes_labels()):
        return
    np, rows = numpy(), few_rows(tap.count_rows(batch.inputs), 2)
    inputs, given = tap.take(batch.inputs, rows), _host(batch.targets)[rows]
    plain, labels = tap._attempt(inputs)[0], np.indices(given.shape)[1] % 2
    if plain is not None and plain.ndim != 3:
        return
    if fits := plain is not None and plain.shape[:2] == given.shape:
        host = _host(plain)
        labels = np.concatenate([host[:, :1].argmin(-1), host[:, 1:].argmax(-1)], axis=1)
    ignored = given == tap.readout.ignore_index
    every, labels = labels, np.where(ignored & ~ignored.all(), given, labels)
    logits, loss = tap._attempt(with_labels(inputs, tap.convert(labels, "targets")))
    if logits is not None and fits:
        slack = _slack(logits) * abs(host).max()
        fits = logits.shape == host.shape and not abs(_host(logits) - host).max() > slack
    logits = plain if logits is None else logits
    if logits is None or logits.ndim != 3 or logits.shape[:2] != given.shape:
        return
    own, readout = None, tap.readout
    if loss is not None and readout.shift_labels is None:
        own = _reproducing(logits, labels, labels != readout.ignore_index, loss)
    if own == (False, True):  # the labels that count were too few to tell them apart
        logits, loss = tap._attempt(with_labels(inputs, tap.convert(every, "targets")))
        if logits is not None and loss is not None:
            own = _reproducing(logits, every, every >= 0, loss)
    tap.readout = replace(readout, decodes=has_decoder_inputs(inputs) or not fits, own_shifts=own)


def _decide(tap: Tap, scored: Scored, batch: Batch, tokens: Array | None) -> bool | None:
    """Whether labels are to be shifted. It is None if this batch has none to tell by."""
    own, inputs = tap.readout.own_shifts, batch.inputs
    if own is not None and len(own) == 1:
        return own[0]
    if own is not None:
        doubt = "The model's own loss is no plain cross-entropy, and does not show how labels align"
    elif not batch.aligned and isinstance(inputs, Mapping) and "inputs_embeds" in inputs:
        doubt = "With inputs_embeds, there are no tokens to compare the labels with"
    elif tokens is None:
        return False
    elif not all(backend_of(x).readable(x) for x in (tokens, scored.targets)):
        doubt = "In a traced fit, the labels cannot be compared with the tokens"
    elif scored.are_tokens(tokens, 0):
        doubt = "The labels equal the tokens, so the model may copy them or continue them"
    else:
        return False if _host(scored.by_position()[1]).any() else None
    raise InvalidValueError(f"{doubt}. {SHIFT_ADVICE}")


def aligned(tap: Tap, scored: Scored, batch: Batch, shape: tuple[int, ...]) -> Scored:
    """A batch's labels as outputs of this `shape` are scored on them. The first labels decide."""
    shift = tap.readout.shift_labels
    tokens = None if batch.aligned else tokens_in(batch.inputs, shape)
    if shift is None and tap._is_causal is not None:
        shift = tap._is_causal and tokens is not None and scored.are_tokens(tokens, 0)
    elif shift is None and len(shape) == 3:
        shift = _decide(tap, scored, batch, tokens)
        tap.readout = replace(tap.readout, shift_labels=shift)
    if not shift or batch.aligned:
        return scored
    return scored.shifted(shape, tokens if tap.readout.own_shifts else None)
