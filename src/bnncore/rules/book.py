"""Finding the rule for a call, and holding what the rule gives to its contract."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias, get_args

from bnncore.backend.pickles import stored
from bnncore.backend.registry import offers
from bnncore.errors import InvalidValueError, warn
from bnncore.jacobians.base import Jacobian
from bnncore.maths.linalg import as_matrix
from bnncore.rules.base import LayerCall, LayerRule, WeightKind, WeightLayout
from bnncore.rules.convolution import ConvolutionRule, TransposedConvolutionRule
from bnncore.rules.elementwise import BroadcastRule, NormalisationRule, PreluRule
from bnncore.rules.embedding import EmbeddingRule
from bnncore.rules.linear import LinearRule
from bnncore.typing import Array

Rules: TypeAlias = Iterable[LayerRule | type[LayerRule] | str]
"""What ``rules=`` takes: rules, their classes, or the names under which plugins offer them."""

_BUILT_IN = (
    LinearRule,
    ConvolutionRule,
    TransposedConvolutionRule,
    NormalisationRule,
    PreluRule,
    BroadcastRule,
    EmbeddingRule,
)
_KINDS = get_args(WeightKind)
_HOOK = "bnncore_layer_rules"
_ADVICE = "Test the rule with bnn_conformance.extensions.check_layer_rule."


class _Blame:
    """A context that names the rule in the errors which one of its methods causes."""

    def __init__(self, rule: LayerRule, operation: str, method: str) -> None:
        self.rule, self.operation, self.method = rule, operation, method

    def __enter__(self) -> None:
        return

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and type(self.rule) not in _BUILT_IN:
            cause = f"{type(error).__name__}: {error}".rstrip(".")
            raise InvalidValueError(
                f"The layer rule {type(self.rule).__name__} failed in {self.method}() for the "
                f"operation {self.operation!r} with {cause}. {_ADVICE}"
            ) from error


@dataclass(frozen=True)
class RuleMatch:
    """A call with the rule that accepted it. A tap uses the rule through these methods.

    Parameters
    ----------
    rule, call
        The rule and the call.
    layout
        What the rule said of the call's weight.
    """

    rule: LayerRule
    call: LayerCall
    layout: WeightLayout

    @property
    def trusted(self) -> bool:
        """Whether the rule is built in. A tap must check any other rule on every batch."""
        return type(self.rule) in _BUILT_IN

    @property
    def is_dense_layer(self) -> bool:
        """Whether the weight is a matrix whose Jacobian is the default one, ``g a'``."""
        plain = self.layout.kind != "other" and self.layout.groups == 1
        return plain and type(self.rule).jacobian is LayerRule.jacobian

    @property
    def has_plain_bias(self) -> bool:
        """Whether the call has a bias with one entry per feature."""
        return getattr(self.call.arguments.get("bias"), "shape", None) == self._feature_shape

    @property
    def _feature_shape(self) -> tuple[int, ...]:
        return self.layout.shape if self.layout.kind == "other" else self.layout.matrix_shape[:1]

    def count(self, output_shape: Sequence[int]) -> tuple[int, int]:
        """Count the positions and the features in the call's output.

        Parameters
        ----------
        output_shape
            The shape of that output.

        Returns
        -------
        The number of positions and the number of features.
        """
        layout, rank = self.layout, len(output_shape)
        with _Blame(self.rule, self.call.operation, "layout"):
            features = math.prod(output_shape[axis] for axis in layout.feature_axes)
            axes = {axis % rank for axis in layout.feature_axes}
            known = layout.kind != "other" or self.has_plain_bias
            misfits = known and math.prod(self._feature_shape) != features
            if misfits or len(axes) < len(layout.feature_axes):
                raise ValueError(f"{layout} does not fit an output {tuple(output_shape)}.")
        return math.prod(n for axis, n in enumerate(output_shape) if axis not in axes), features

    def inputs(self, positions: int, **arrays: object) -> Array:
        """Compute what the weight multiplies.

        Parameters
        ----------
        positions
            The number of positions in the call's output.
        arrays
            Arguments that replace those of the call, if it was matched without their values.

        Returns
        -------
        An array ``(positions, width)``.
        """
        layout = self.layout
        with _Blame(self.rule, self.call.operation, "inputs"):
            found = self.rule.inputs(self.call.changed(**arrays), layout)
            if math.prod(found.shape[:-1]) != positions:
                raise ValueError(
                    f"It gave the shape {tuple(found.shape)}, but the axes before the last must "
                    f"hold the output's {positions} positions."
                )
            return as_matrix(found)

    def jacobian(self, inputs: Array, gradients: Array, size: int) -> Jacobian:
        """Compute the weight's Jacobian.

        Parameters
        ----------
        inputs, gradients
            ``(n, t, width)`` and ``(n, k, t, features)``, as `LayerRule.jacobian` takes them.
        size
            The number of parameters, with the bias if the inputs have a column for it.

        Returns
        -------
        A Jacobian ``(n, k, size)``.
        """
        with _Blame(self.rule, self.call.operation, "jacobian"):
            found = self.rule.jacobian(inputs, gradients, self.layout)
            if not isinstance(found, Jacobian):
                raise TypeError(f"It gave a {type(found).__name__}; wrap it in a DenseJacobian.")
            if tuple(found.shape) != (wanted := (*gradients.shape[:2], size)):
                raise ValueError(
                    f"Inputs of width {inputs.shape[-1]} gave a Jacobian {tuple(found.shape)}, "
                    f"but it must be {wanted}."
                )
        return found

    def warn_unexplained(self, parameters: Sequence[str]) -> None:
        """Say that the rule failed the gradient check.

        Parameters
        ----------
        parameters
            The names of the parameters whose Jacobian was wrong.
        """
        warn(
            f"The layer rule {type(self.rule).__name__} does not give the model's own gradient in "
            f"{list(parameters)}, so they take the slow, exact path and have no Kronecker "
            f"factors. {_ADVICE}"
        )


def _as_rule(item: object) -> LayerRule:
    rule = item() if isinstance(item, type) and issubclass(item, LayerRule) else item
    if not isinstance(rule, LayerRule):
        raise InvalidValueError(f"A layer rule must be a LayerRule, not {item!r}.")
    operations: object = rule.operations
    if not (
        isinstance(operations, Mapping)
        and operations
        and all(isinstance(names, tuple) and "weight" in names for names in operations.values())
    ):
        raise InvalidValueError(
            f"{type(rule).__name__}.operations must map each operation's name to a tuple with the "
            f'names of its arguments, one of which is "weight", but it is {operations!r}.'
        )
    return rule


def _offered() -> dict[str, LayerRule]:
    """The plugins' rules by name. A faulty plugin costs a warning, and touches no other."""
    answers, faults = offers(_HOOK)
    rules, faults = dict[str, LayerRule](), [fault for fault in faults if _HOOK in fault]
    for plugin, answer in answers.items():
        try:
            if not isinstance(answer, Mapping):
                raise TypeError(f"It must return a mapping of names to rules, not {answer!r}.")
            for name, rule in {name: _as_rule(item) for name, item in answer.items()}.items():
                rules[f"{plugin}.{name}" if name in rules else name] = rule
        except Exception as error:
            faults.append(f"Plugin {plugin!r} failed in {_HOOK}: {error}")
    for fault in faults:
        warn(f"{fault} Its layer rules are not used; mend or remove the plugin.")
    return rules


def _bound(
    operation: str,
    names: Sequence[str],
    function: Callable[..., Array],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> LayerCall:
    """A call that is run with the same positional and keyword arguments as the model's."""
    positional = [names[k] if k < len(names) else str(k) for k in range(len(args))]
    keywords = list(kwargs)

    def run(arguments: Mapping[str, object]) -> Array:
        return function(*(arguments[k] for k in positional), **{k: arguments[k] for k in keywords})

    return LayerCall(operation, {**dict(zip(positional, args, strict=True)), **kwargs}, run)


@stored
class RuleBook:
    """The rules that a tap uses: those that it was given, the built-in ones, and the plugins'.

    They are tried in that order, so installing a plugin changes no layer that has a built-in rule.

    Parameters
    ----------
    rules
        Rules, their classes, or the names under which plugins offer them.

    Examples
    --------
    >>> import numpy as np
    >>> x, weight = np.ones((5, 3)), np.ones((2, 3))
    >>> match = RuleBook().match("linear", lambda x, w: x @ w.T, (x, weight), {})
    >>> match.count(match.call.run().shape), match.inputs(5).shape
    ((5, 2), (5, 3))
    """

    def __init__(self, rules: Rules = ()) -> None:
        if isinstance(rules, str) or not isinstance(rules, Iterable):
            raise InvalidValueError(f"rules must be a list of layer rules, not {rules!r}.")
        offered, given = _offered(), []
        for item in rules:
            if isinstance(item, str) and item not in offered:
                raise InvalidValueError(
                    f"No plugin offers a layer rule {item!r}; they offer {sorted(offered)}."
                )
            given.append(offered[item] if isinstance(item, str) else _as_rule(item))
        self._rules: dict[str, list[LayerRule]] = {}
        for rule in (*given, *(cls() for cls in _BUILT_IN), *offered.values()):
            for operation in rule.operations:
                self._rules.setdefault(operation, []).append(rule)

    def __contains__(self, operation: str) -> bool:
        return operation in self._rules

    def match(
        self,
        operation: str,
        function: Callable[..., Array],
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> RuleMatch | None:
        """Find the first rule that accepts a call.

        Parameters
        ----------
        operation
            The operation's name.
        function
            The framework's function for it.
        args, kwargs
            The arguments that the model gave to `function`.

        Returns
        -------
        The match, or None if no rule accepts the call.
        """
        for rule in self._rules.get(operation, ()):
            call = _bound(operation, rule.operations[operation], function, args, kwargs)
            weight = call.arguments.get("weight")
            if weight is None and call.arguments.get("bias") is None:
                continue
            with _Blame(rule, operation, "layout"):
                layout: object = rule.layout(call)
                if layout is None:
                    continue
                if not isinstance(layout, WeightLayout) or layout.kind not in _KINDS:
                    raise TypeError(
                        "It must give None or a WeightLayout whose kind is one of "
                        f"{_KINDS}, not {layout!r}."
                    )
                if weight is not None and layout.shape != getattr(weight, "shape", None):
                    raise ValueError(f"{layout} does not have the weight's shape.")
            return RuleMatch(rule, call, layout)
        return None
