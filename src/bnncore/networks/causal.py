"""Labels that are a language model's own inputs, and so belong to the position before."""

from collections.abc import Mapping
from typing import cast

from bnncore.arrays.inputs import accept
from bnncore.backend import backend_of
from bnncore.errors import InvalidValueError, warn
from bnncore.likelihoods.scoring import Scored
from bnncore.maths.axes import move_axis
from bnncore.networks.readout import attention_masks
from bnncore.networks.tap import Tap
from bnncore.typing import Array, HostArray

TOKENS = "input_ids"
_ADVICE = (
    "Pass shift_labels=True if each label is the token at its own position, as in Hugging Face's "
    "batches, or shift_labels=False if it is what that position predicts."
)


def _key(inputs: Mapping[str, object]) -> str:
    """The name of the tokens, which is `TOKENS` or else the first that is not a mask's."""
    return TOKENS if TOKENS in inputs else next((k for k in inputs if "mask" not in str(k)), TOKENS)


def _is_named(inputs: object) -> bool:
    return isinstance(inputs, Mapping) and TOKENS in inputs


def _tokens(inputs: object, shape: tuple[int, ...]) -> Array | None:
    """The token indices ``(n, t)`` in the inputs, for outputs ``(n, t, c)`` of this `shape`."""
    first = inputs[0] if isinstance(inputs, tuple) else inputs
    first = inputs.get(_key(inputs)) if isinstance(inputs, Mapping) else first
    found = cast("Array | None", first)
    if found is None or len(shape) != 3 or getattr(found, "shape", None) != shape[:2]:
        return None
    return found if backend_of(found).xp.isdtype(found.dtype, "integral") else None


def _with_tokens(inputs: object, tokens: Array) -> object:
    if isinstance(inputs, Mapping):
        return {**inputs, _key(inputs): tokens}
    return (tokens, *inputs[1:]) if isinstance(inputs, tuple) else tokens


def _probe_at(tokens: HostArray, real: HostArray, named: bool) -> tuple[int, int] | None:
    """The row and position of a `real` token to change, with real ones around it.

    One in a run of equal tokens comes last: it may be unmarked padding, or an image's placeholder.
    """
    before = real.cumsum(axis=1) - real
    inner = real & (before > 0) & (named | (before < real.sum(axis=1, keepdims=True) - 1))
    alone, differs = inner.copy(), tokens[:, 1:] != tokens[:, :-1]
    alone[:, 1:] &= differs
    alone[:, :-1] &= differs
    usable = alone if alone.any() else inner
    row = int(usable.sum(axis=1).argmax())
    (places,) = usable[row].nonzero()
    return (row, int(places[(len(places) - 1) // 2])) if len(places) else None


def _is_causal(
    tap: Tap, inputs: object, shape: tuple[int, ...], epsilon: float, labelled: Array | None
) -> bool | None:
    """Whether a token moves no output before it. It is None if these rows cannot show that.

    A model that has no `TOKENS` by name must also carry the token on to later positions, or it
    would be as likely to copy its inputs as to continue them.
    """
    tokens, named = cast("Array", _tokens(inputs, shape)), _is_named(inputs)
    ops, masks = backend_of(tokens), attention_masks(inputs)
    xp = ops.xp
    mask = masks[-1] if masks and masks[-1].shape == shape[:2] else tokens == tokens
    if not ops.readable(mask):
        return None
    real = ops.to_host(mask)
    host = ops.to_host(tokens)
    sure = real if labelled is None else real & backend_of(labelled).to_host(labelled)
    if (found := _probe_at(host, sure, named) or _probe_at(host, real, named)) is None:
        return None
    row, place = found
    (places,), one = real[row].nonzero(), tap.take(inputs, slice(row, row + 1))
    own = tokens[row : row + 1, :]
    other = xp.where(own > 0, own - 1, own + 1)
    changed = xp.where(xp.arange(shape[1], device=ops.device(own)) == place, other, own)
    before, after = (
        move_axis(tap.outputs(x), tap.readout.class_axis, -1)[0, ...]
        for x in (one, _with_tokens(one, changed))
    )
    if not ops.readable(before):
        return None
    gaps = ops.to_host(xp.max(xp.abs(after - before), axis=-1))
    earlier, later = gaps[places[places < place]].max(), gaps[place + 1 :].max(initial=0)
    rounding = 64 * epsilon * float(ops.to_host(xp.max(xp.abs(before))))
    if earlier <= 1e-5 * gaps[place]:
        # In half precision, `rounding` is as large as the outputs.
        return bool(gaps[place] > 0 and (named or later > min(rounding, 1e-3 * gaps[place])))
    return False if earlier > rounding else None


def causal_tokens(
    tap: Tap, inputs: object, shape: tuple[int, ...], epsilon: float, labelled: Array | None = None
) -> Array | None:
    """The tokens that labels would be shifted for, if the model is causal over its own classes.

    The test prefers positions that are `labelled`, since those are not padding.
    """
    tokens = _tokens(inputs, shape)
    if tokens is None:
        return None
    ops = backend_of(tokens)
    if tap._is_causal is None and ops.readable(tokens):
        # Tags are not tokens, but a few tokens, such as an image's, may have no class.
        if (ops.to_host(tokens) >= shape[2]).mean() > 0.5:
            return None
        tap._is_causal = _is_causal(tap, inputs, shape, epsilon, labelled)
    return tokens if tap._is_causal else None


def _matches(scored: Scored, tokens: Array) -> float:
    """The weighted share of the labels that equal these `tokens`."""
    xp = backend_of(tokens).xp
    same = xp.astype(scored.targets == tokens, tokens.dtype)
    return float(xp.sum(scored.weighted(same)) / xp.sum(scored.weighted(xp.ones_like(same))))


class Shifts:
    """Decides for each batch of one pass whether its labels are to be shifted."""

    def __init__(self, tap: Tap) -> None:
        self._tap = tap
        self._shifted: bool | None = None
        self._left_in_doubt = self._named_in_doubt = self._has_warned = False

    def applied(
        self, scored: Scored, inputs: object, shape: tuple[int, ...], epsilon: float
    ) -> Scored:
        """The labels as the outputs ``(n, t, c)`` of this `shape` are scored on them."""
        asked = self._tap.readout.shift_labels
        if asked is None and len(shape) == 3:
            asked = self._decide(scored.likeliest(), inputs, shape, epsilon)
        return scored.shifted(shape) if asked else scored

    def require_decided(self) -> None:
        """End a pass, in which no batch may have been long enough to show what its labels mean."""
        if self._left_in_doubt and self._tap._is_causal is None:
            reason = "The labels equal the tokens, but no batch shows whether the model is causal"
            if self._named_in_doubt:
                raise InvalidValueError(f"{reason}. {_ADVICE}")
            self._warn(reason)

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            warn(f"{reason}. The labels are not shifted. {_ADVICE}")
        self._has_warned = True

    def _decide(
        self, scored: Scored, inputs: object, shape: tuple[int, ...], epsilon: float
    ) -> bool:
        found = _tokens(inputs, shape)
        embedded = isinstance(inputs, Mapping) and "inputs_embeds" in inputs
        if found is None and embedded:
            self._warn(f"With inputs_embeds, there are no {TOKENS} to compare the labels with")
        if found is None:
            return False
        if not all(backend_of(x).readable(x) for x in (found, scored.targets)):
            self._warn("In a traced fit, the labels cannot be compared with the input tokens")
            return False
        call, (tokens,) = accept(tokens=found, like=scored.targets)
        labelled = scored.weighted(call.xp.ones_like(tokens)) > 0
        if not bool(call.xp.any(labelled)):
            return False

        def is_causal() -> bool:
            return causal_tokens(self._tap, inputs, shape, epsilon, labelled) is not None

        verdict = bool(scored.equal_to(tokens))
        ahead = call.xp.concat([tokens[:, 1:], tokens[:, -1:]], axis=1)
        if (
            not verdict
            and _matches(scored, tokens) > max(0.5, _matches(scored, ahead))
            and is_causal()
        ):
            self._warn("The model is causal, and most labels equal the input tokens, but not all")
        if verdict and not is_causal():
            if self._tap._is_causal is None and _is_named(inputs) and shape[1] > 1:
                raise InvalidValueError(
                    f"The labels equal {TOKENS}, but this batch does not show whether the model is "
                    f"causal. {_ADVICE}"
                )
            self._left_in_doubt |= self._tap._is_causal is None
            self._named_in_doubt |= self._left_in_doubt and _is_named(inputs)
            return False
        if verdict and self._shifted is False:
            # At a repeated token or a row's end, labels shifted by hand can match by chance.
            verdict = not bool(scored.equal_to(ahead))
        if verdict and self._left_in_doubt:
            raise InvalidValueError(
                f"The model is causal, but an earlier batch was too short to show that. {_ADVICE}"
            )
        if self._shifted not in (None, verdict) and is_causal():
            raise InvalidValueError(
                f"The labels equal the input tokens in some batches, but not in others. {_ADVICE}"
            )
        self._shifted = verdict
        return verdict
