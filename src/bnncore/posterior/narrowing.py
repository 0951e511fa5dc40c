"""Whether a posterior's factors still give its variances after they are rounded to float32."""

from bnncore.backend import backend_of
from bnncore.backend.transfer import move_like
from bnncore.errors import InvalidValueError
from bnncore.factors.base import Factor
from bnncore.maths.linalg import add_up, transpose
from bnncore.posterior.summary import Summary
from bnncore.typing import Array, HostArray

_PROBES = 4
_TOLERANCE = 0.01


def _variances(factor: Factor, rows: Array) -> HostArray:
    ops, (scale, parts) = backend_of(rows), factor.whiten(rows)
    return ops.to_host(scale * add_up([ops.sum_squares(part) for part in parts]))


def require_same_variances(
    summary: Summary, wide: tuple[Factor, ...], narrow: tuple[Factor, ...], beside: Array
) -> None:
    """Refuse `narrow` factors, which are `beside` that array, if they differ from the `wide`.

    Random directions show the largest variances. Their products with the curvature show the
    smallest, which is where the data lie and where rounding does the most harm.
    """
    like, ops = summary.totals, backend_of(summary.totals)
    blocks = zip(summary.curvature, summary.layout.blocks, wide, narrow, strict=True)
    for block, layers, old, new in blocks:
        draws = ops.normal(0, (old.size, _PROBES), like)
        rows = transpose(ops.xp.concat([draws, block.operator() @ draws], axis=1))
        lengths = ops.xp.sqrt(ops.sum_squares(rows))[:, None]
        rows = rows / ops.xp.where(lengths > 0, lengths, ops.xp.ones_like(lengths))
        before, after = _variances(old, rows), _variances(new, move_like(rows, beside))
        if not (abs(after - before) <= _TOLERANCE * before).all():
            raise InvalidValueError(
                f"The posterior over {list(dict(layers))} is too ill-conditioned for float32: "
                f"rounding changes its variances by more than {_TOLERANCE:.0%}. Keep "
                "float64, or use a larger prior_precision."
            )
