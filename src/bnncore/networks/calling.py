"""What every tap checks when it calls a model: the rows, the arguments and the subset's names."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from bnncore.errors import InvalidValueError, ShapeError
from bnncore.typing import A, Array


class NotRowsError(ShapeError):
    """Some inputs cannot be cut into rows that the model takes apart."""


def count_rows(leaves: Mapping[str, Array]) -> int:
    """Count the rows in a model's inputs.

    Parameters
    ----------
    leaves
        The arrays in the inputs.

    Returns
    -------
    The length of the first array that has an axis.
    """
    for leaf in leaves.values():
        if leaf.ndim:
            return leaf.shape[0]
    raise ShapeError("The inputs hold no array with an axis of rows.")


def with_row_axis(outputs: A, rows: int) -> A:
    """Check that a model's outputs have the rows on their first axis.

    Parameters
    ----------
    outputs
        What the model returned.
    rows
        The number of rows that it was given.

    Returns
    -------
    The outputs ``(rows, ...)``. For one row, the axis that a ``squeeze()`` removed is put back.
    """
    if tuple(outputs.shape[:1]) == (rows,):
        return outputs
    if rows == 1:
        return outputs[None, ...]
    raise ShapeError(
        f"The model gave outputs of shape {tuple(outputs.shape)} for {rows} rows. Inputs and "
        "outputs must have the rows on their first axis."
    )


def require_arguments(function: Callable[..., object], *args: object, **kwargs: object) -> None:
    """After a `TypeError` from a model, explain it if the inputs did not fit its signature.

    Parameters
    ----------
    function
        The model.
    args, kwargs
        What it was called with.
    """
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except ValueError:  # not every callable has a signature
        return
    except TypeError as error:
        raise ShapeError(
            f"The inputs do not fit the model's arguments: {error}. Put several inputs in a tuple "
            "of their own, so that a batch is ((x, t), y); a third item of a batch is its "
            "sample_weight. A JAX function gets that tuple whole, as apply(params, inputs)."
        ) from error


def select(
    subset: object, names: Sequence[str], separator: str, used: Collection[str] | None = None
) -> list[str]:
    """Resolve the names that a user gave as ``subset``.

    Parameters
    ----------
    subset
        One or several names of parameters, or of modules that hold them.
    names
        The names of all parameters.
    separator
        What joins a module's name to the names of its members.
    used
        Those that reach the outputs, if that is known. Each name must cover one of them.

    Returns
    -------
    The chosen names, in the order of `names`.

    Examples
    --------
    >>> select("head", ["body.weight", "head.weight", "head.bias"], ".")
    ['head.weight', 'head.bias']
    """
    wanted = subset if isinstance(subset, Iterable) and not isinstance(subset, str) else [subset]
    chosen = set()
    for item in wanted:
        found = {name for name in names if name == item or name.startswith(f"{item}{separator}")}
        if not found:
            import difflib

            close = difflib.get_close_matches(str(item), names, n=5, cutoff=0.3) or list(names[:5])
            raise InvalidValueError(
                f'subset has the unknown name {item!r}. Give "last_layer", "all", or names of '
                f"modules or parameters such as {close}."
            )
        if used is not None and found.isdisjoint(used):
            raise InvalidValueError(
                f"subset has {item!r}, which reaches no output for any row. Leave it out."
            )
        chosen |= found
    if not chosen:
        raise InvalidValueError("subset is empty.")
    return [name for name in names if name in chosen]
