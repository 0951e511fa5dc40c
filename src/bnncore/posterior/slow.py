"""A warning before work that would take minutes, where another option takes seconds."""

import math

from bnncore.errors import warn

STEPS_PER_MINUTE = 1.2e12  # multiplications on a few cores


class SlowWork:
    """It warns once. `advice` names the quicker way, and `batches` is 0 if that is unknown."""

    def __init__(self, advice: str, batches: int = 1) -> None:
        self._advice, self._batches, self._has_warned = advice, max(1, batches), False

    def expect(self, steps: float, work: str, advice: str = "") -> None:
        """Note some `work`, which takes at least so many multiplications in each batch."""
        minutes = steps * self._batches / STEPS_PER_MINUTE
        if minutes > 1 and not self._has_warned:
            self._has_warned = True
            warn(
                f"{work} will need {math.ceil(minutes):,} minutes or more on a CPU. "
                f"{advice or self._advice}"
            )
