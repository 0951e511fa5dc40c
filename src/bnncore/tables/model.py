"""The base of the estimators for tables, and of their fitted states."""

from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

from bnncore.backend.pickles import stored
from bnncore.backend.registry import numpy
from bnncore.errors import NotFittedError
from bnncore.tables.scaling import Scaling


def host_generator(seed: int, stream: int) -> Any:
    """A NumPy generator for shuffles and initial weights, so that all backends draw the same."""
    return numpy().random.default_rng([seed, stream])


class FittedState(ABC):
    """A record that holds everything an estimator has learnt. It is what `save` writes."""

    scaling: Scaling

    @abstractmethod
    def estimator(self) -> "TableModel[Any]":
        """Make an estimator that is in this state."""


State = TypeVar("State", bound=FittedState)


@stored
class TableModel(Generic[State]):
    """An estimator whose immutable state is replaced only when a fit has succeeded."""

    _state: State | None = None

    @property
    def state(self) -> State:
        """Everything that has been fitted, as an immutable record."""
        if self._state is None:
            raise NotFittedError(f"This {type(self).__name__} is not fitted; call fit(x, y) first.")
        return self._state

    @property
    def scaling(self) -> Scaling:
        """The standardisation of the data. The weights work in its standardised units."""
        return self.state.scaling
