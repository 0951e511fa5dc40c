"""What likelihoods of a positive mean and a dispersion share."""

import math
from typing import Any, ClassVar

from bnncore.backend import backend_of
from bnncore.backend.inputs import check_number
from bnncore.likelihoods.averaged import AveragedLikelihood
from bnncore.typing import Array


class DispersedLikelihood(AveragedLikelihood):
    """The outputs are a log mean and, unless the `dispersion` is given, its logarithm."""

    support: ClassVar[tuple[float, float]] = 0.0, math.inf
    _has_kernel: ClassVar[bool] = True
    dispersion: float | None

    def __post_init__(self) -> None:
        if self.dispersion is not None:
            own = check_number("dispersion", self.dispersion, above=0)
            object.__setattr__(self, "dispersion", own)

    @property
    def paired_outputs(self) -> Any:  # type: ignore[override]
        """Whether the model gives the dispersion too."""
        return self.dispersion is None

    def _read(self, outputs: Array) -> tuple[Array, Array]:
        """The log mean and the shape, which is 1 over the dispersion, from outputs ``(..., p)``."""
        xp, log_mean = backend_of(outputs).xp, outputs[..., 0]
        if self.dispersion is None:
            return log_mean, xp.exp(-outputs[..., 1])
        return log_mean, xp.full_like(log_mean, 1 / self.dispersion)

    def _by_output(self, of_mean: Array, of_dispersion: Array) -> Array:
        """Two arrays in the targets' shape, as one in that of the outputs."""
        if self.dispersion is None:
            return backend_of(of_mean).xp.stack([of_mean, of_dispersion], axis=-1)
        return of_mean

    def target_mean(self, mean: Array, covariance: Array) -> Array:
        return backend_of(mean).xp.exp(mean[..., 0])
