"""KFAC (Martens and Grosse, 2015), for a layer ``s = W a`` whose outputs have gradients ``g``.

The Jacobian in ``W`` is ``g kron a``, so the curvature of ``N`` rows is about

    G kron (A / N) = (Qg kron Qa) diag(lg kron la) (Qg kron Qa)'.
"""

from collections.abc import Callable

from bnncore.backend import backend_of
from bnncore.backend.inputs import accept, check_axes
from bnncore.backend.memory import short_runs
from bnncore.errors import ShapeError
from bnncore.maths.decompositions import gram_eigh
from bnncore.maths.linalg import add_up, concat, project, transpose
from bnncore.typing import A, Array, ArrayLike


def outer_sum(x: A, earlier: A | None = None) -> A:
    """``A = sum a a'``, or ``G = sum g g'`` for `g` times a root of the likelihood's curvature."""
    ops = backend_of(x)
    return ops.gram(ops.pool_rows(x), plus=earlier)


def eigenpairs(inputs: Array, count: Array, outputs: Array) -> tuple[Array, Array, Array, Array]:
    """The eigenvalues and vectors ``la, Qa`` of ``A / N``, and ``lg, Qg`` of ``G``."""
    return *gram_eigh(mean_inputs(inputs, count)), *gram_eigh(outputs)


def eigenvalues(la: A, lg: A) -> A:
    """``lg kron la``: the curvature along the columns of ``Qg kron Qa``."""
    return backend_of(la).xp.reshape(lg[:, None] * la, (-1,))


def weight_variances(eigenvalues: A, prior: A, noise: A) -> A:
    """The fit: the variances ``v_ij`` along those. The prior adds exactly, with no damping."""
    return 1 / (eigenvalues / noise + prior)


def predictive_variances(
    a: A, g: A, qa: A | None, qg: A | None, v: A, forms: Callable[[A], list[A]]
) -> A:
    """The prediction: ``sum_ij (Qg' g)_i^2 v_ij (Qa' a)_j^2``, as ``(n, c, k)`` for ``k`` priors.

    `a` is ``(n, 1, in)``, `g` ``(n, c, out)`` and `v` ``(k, out in)``. For logits, `forms` adds the
    centred `g` to the plain one, which gives ``k`` more columns.
    """
    of_layer = transpose(layer_variances(turn(a, qa), v))
    return concat([backend_of(x).matmul(x * x, of_layer) for x in forms(turn(g, qg))], axis=-1)


def layer_variances(a: A, v: A) -> A:
    """``sum_j v_ij a_j^2``, ``(n, k, out)``."""
    ops, (n, _, width), (k, size) = backend_of(a), a.shape, v.shape
    table = ops.xp.reshape(v, (k * size // width, width))
    return ops.xp.reshape(ops.matmul(a[:, 0, :] ** 2, transpose(table)), (n, k, size // width))


def turn(x: A, vectors: A | None) -> A:
    """``Qa' a`` or ``Qg' g``, on the last axis. None or a vector stands for the identity."""
    return x if vectors is None or vectors.ndim == 1 else project(x, vectors)


def mean_inputs(inputs: Array, count: Array) -> Array:
    """``A / N``, for ``N`` rows and positions. With none it is 0."""
    xp = backend_of(count).xp
    return inputs / xp.where(count == 0, xp.ones_like(count), count)


def kfac_factors(
    activations: ArrayLike[A], gradients: ArrayLike[A], *, check: bool = True
) -> tuple[A, A]:
    """Compute the two Kronecker factors of a linear layer's curvature.

    Both are means over the rows, so their Kronecker product is ``n`` times smaller than the summed
    curvature.

    Parameters
    ----------
    activations
        The layer's inputs ``a``, of shape ``(n, in)``.
    gradients
        The gradients ``g`` in the layer's outputs, of shape ``(n, out)``.
    check
        Whether to refuse NaN and infinity.

    Returns
    -------
    ``a'a / n`` of shape ``(in, in)``, and ``g'g / n`` of shape ``(out, out)``.

    Examples
    --------
    >>> inputs, outputs = kfac_factors([[1, 0], [1, 2]], [[1], [3]])
    >>> inputs.tolist(), outputs.tolist()
    ([[1.0, 1.0], [1.0, 2.0]], [[5.0]])
    """
    call, (a, g) = accept(activations=activations, gradients=gradients, check=check)
    check_axes("activations", a, "rows", "inputs")
    check_axes("gradients", g, "rows", "outputs")
    rows = a.shape[0]
    if rows != g.shape[0] or 0 in (*a.shape, *g.shape):
        raise ShapeError(
            f"activations {tuple(a.shape)} and gradients {tuple(g.shape)} need the same number "
            "of rows, and at least one row and column."
        )
    a, g = call.finite("activations", a), call.finite("gradients", g)
    if len(runs := short_runs(rows, a)) == 1:
        a, g = outer_sum(a), outer_sum(g)
    else:
        a, g = (add_up(outer_sum(x[some, :]) for some in runs) for x in (a, g))
    return call.result(a / rows), call.result(g / rows)
