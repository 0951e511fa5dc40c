"""A matrix ``rows' rows`` that is factored without ever being formed."""

from typing import ClassVar

from bnncore.arrays.inputs import Call
from bnncore.backend.records import record
from bnncore.maths.decompositions import is_tracked, root_eigh, ties
from bnncore.maths.linalg import diagonal, identity, rounding_level, transpose
from bnncore.operators.basis import Rotation
from bnncore.operators.eigenbasis import SpectralFactor
from bnncore.operators.factor import Factor, require_pivots
from bnncore.operators.lowrank import RowOperator
from bnncore.operators.triangular import TriangularFactor
from bnncore.typing import Array


@record()
class QROperator(RowOperator):
    """The Gram matrix of `rows` ``(n, d)``, factored by QR or SVD to keep twice the digits."""

    squares_condition: ClassVar[bool] = False

    def factorize(self, call: Call, prior: Array, noise: Array, previous: Factor | None) -> Factor:
        ops, xp = call.ops, call.xp
        proper = prior > 0
        if 0 < self.rows.shape[0] < self.size and call.reads(proper) and call.ops.all_true(proper):
            basis = Rotation(*root_eigh(self.rows / xp.sqrt(prior)), prior)
            null = basis.values <= rounding_level(self.rows) * xp.max(basis.values)
            if is_tracked(self.rows) and bool(xp.any(ties(basis.values, null))):
                return super().factorize(call, prior, noise, None)  # it needs no eigenvectors
            precisions = basis.eigenvalues() / noise + 1
            # What lies outside the rows' span is found to rounding, and must stay below the rest.
            sound = precisions * rounding_level(self.rows) ** 2 < 1
            return SpectralFactor(basis, require_pivots(call, sound, 1 / precisions))
        self._reserve_dense(call, prior)
        ridge = xp.sqrt(noise * prior) * identity(self.size, prior)
        stacked = xp.concat([self.rows, ridge], axis=0)
        lower = transpose(ops.qr_triangle(stacked))
        pivots, lengths = diagonal(lower), xp.sqrt(ops.sum_squares(transpose(stacked)))
        sound = xp.abs(pivots) > rounding_level(lower) * lengths
        lower = require_pivots(call, sound, xp.where(pivots < 0, -lower, lower))
        return TriangularFactor(lower, noise)
