"""The leaves of a model's pytree: their names, and which of them are state and not weights."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from bnn_adapters.jax.layers.variational import rho_names

_KNOWN_STATE = ("batch_stats", "cache", "intermediates", "perturbations")


def named_leaves(tree: object, is_leaf: Callable[[object], bool] | None = None) -> dict[str, Any]:
    """The leaves by their paths."""
    pairs = jax.tree.leaves_with_path(tree, is_leaf)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in pairs}


def _is_state(node: object) -> bool:
    """Whether NNX or Equinox marks a node as state. Neither need be installed."""
    kinds = {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(node).__mro__}
    if ("flax", "Variable") in kinds:
        return ("flax", "Param") not in kinds
    return not kinds.isdisjoint({("equinox", "State"), ("equinox", "StateIndex")})


def _is_collections(node: object) -> bool:
    """Whether a node has the form of Flax's variables, where only ``"params"`` is trained."""
    return (
        isinstance(node, Mapping)
        and "params" in node
        and all(isinstance(item, Mapping) for item in node.values())
    )


def trained(params: object, names: list[str]) -> tuple[list[str], list[str]]:
    """The leaves' `names` without state, such as running statistics, and the doubtful ones."""
    state, unsure = [], []
    for path, node in named_leaves(params, lambda x: _is_state(x) or _is_collections(x)).items():
        if _is_state(node):
            state.append(path)
        elif _is_collections(node):
            others = {key: f"{path}/{key}".lstrip("/") for key in node if key != "params"}
            state += [name for key, name in others.items() if key in _KNOWN_STATE]
            unsure += [name for key, name in others.items() if key not in _KNOWN_STATE]

    for path, node in named_leaves(params, lambda x: bool(rho_names(x))).items():
        state += [f"{path}/{rho}".lstrip("/") for rho in rho_names(node)]

    def under(name: str, paths: list[str]) -> bool:
        return any(f"{name}/".startswith(f"{path}/") for path in paths)

    kept = [name for name in names if not under(name, state)]
    return kept, [name for name in kept if under(name, unsure)]
