"""A precision that is held as a basis and the variances along it."""

from bnncore.backend import backend_of
from bnncore.backend.records import record
from bnncore.errors import ShapeError
from bnncore.maths.special import safe_sqrt
from bnncore.operators.basis import Basis
from bnncore.operators.factor import Factor
from bnncore.typing import Array


@record(variances="m")
class SpectralFactor(Factor):
    """A posterior that is independent along a basis, with these variances."""

    basis: Basis
    variances: Array

    @property
    def size(self) -> int:
        return self.basis.size

    @property
    def draw_size(self) -> int:
        return int(self.variances.shape[0])

    def check_consistent(self) -> None:
        """Raise if the parts disagree in size, as those from a damaged file may."""
        if self.variances.shape != self.basis.eigenvalues().shape:
            raise ShapeError("The variances do not fit their basis.")

    def log_det(self) -> Array:
        xp = backend_of(self.variances).xp
        return self.basis.log_det() - xp.sum(xp.log(self.variances))

    def whiten(self, rows: Array) -> tuple[Array, list[Array]]:
        one = backend_of(rows).xp.ones_like(self.variances[0])
        return one, [self.basis.rotate(rows) * safe_sqrt(self.variances)]

    def color(self, draws: Array) -> Array:
        return self.basis.unrotate(draws * backend_of(draws).xp.sqrt(self.variances))

    def marginals(self) -> Array:
        return self.basis.marginals(self.variances)

    def diagonal_form(self) -> tuple[Basis, Array]:
        return self.basis, self.variances
