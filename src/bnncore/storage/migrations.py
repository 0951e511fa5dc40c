"""What turns the core's objects of formats 1 and 2 into today's."""

from typing import Any

from bnncore.backend.pickles import State, forward_paths, migration
from bnncore.backend.records import record
from bnncore.likelihoods import Categorical, Heteroscedastic, Poisson
from bnncore.models.ensemble import fitted  # noqa: F401 (an estimator's parts may be stored alone)
from bnncore.models.ensemble.link import Link, Positive
from bnncore.models.ensemble.student import ScaledStudentT
from bnncore.networks.laplace import NetworkLaplace


def migrated_node(node: dict[str, Any]) -> dict[str, object]:
    """A node of a file's tree. In version 1, a classifier names no link, and had the probit."""
    if node.get("type") == "Categorical":
        return node | {"settings": {"link": "probit"} | node["settings"]}
    return node


class _ProbitCategorical:
    def __new__(cls) -> Any:
        return Categorical(link="probit")


@migration(NetworkLaplace)
def _(state: State) -> State:
    return {"_level": None} | state


class _Head:
    """An estimator's likelihood in format 2, which becomes a `Link` as soon as it is filled."""

    def link(self) -> Link:
        raise NotImplementedError

    def __setstate__(self, state: State) -> None:
        vars(self).update(state)
        self.__post_init__()

    def __post_init__(self) -> None:
        object.__setattr__(self, "__dict__", vars(self.link()))
        object.__setattr__(self, "__class__", Link)


@record()
class RealHead(_Head):
    centre: float
    unit: float
    floor: float
    robust: bool = False
    constant: bool = False

    def link(self) -> Link:
        own = ScaledStudentT() if self.robust else Heteroscedastic()
        return Link(own, (None, Positive(self.floor)), self.centre, self.unit, 2 - self.constant)


@record()
class CountHead(_Head):
    unit: float

    def link(self) -> Link:
        return Link(Poisson(), (Positive(1e-12, self.unit),), varying=1)


@record()
class ClassHead(_Head):
    classes: int

    def link(self) -> Link:
        return Link.of_classes(self.classes)


def forward_old_paths() -> None:
    """Call it once all modules are imported, since some of the paths still exist."""
    forward_paths("bnncore", "laplace.likelihoods", Categorical=_ProbitCategorical)
    forward_paths(
        "bnncore",
        """
        classes gaussian layers linalg memory mlp moments prediction storage tables transfer
        variational laplace laplace.batch laplace.factors laplace.network laplace.posterior
        laplace.spectral laplace.summary laplace.tap laplace.curvature laplace.curvature.diagonal
        laplace.curvature.full laplace.curvature.kronecker laplace.curvature.lowrank
        laplace.curvature.qr pbp pbp.prior pbp.step pbp.trainer regressor regressor.estimator
        regressor.member models.ensemble.heads
        """,
    )
