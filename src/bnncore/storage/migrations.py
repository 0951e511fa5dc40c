"""What turns the core's objects of formats 1 and 2 into today's."""

from typing import Any

from bnncore.backend.pickles import State, forward_paths, migration
from bnncore.backend.records import record
from bnncore.curvature.ekfac import EigenCurvature
from bnncore.curvature.lowrank import LowRankCurvature
from bnncore.curvature.qr import QRCurvature
from bnncore.likelihoods import Categorical, Heteroscedastic, Poisson
from bnncore.networks.laplace import NetworkLaplace
from bnncore.tables.ensemble import fitted  # noqa: F401 (an estimator's parts may be stored alone)
from bnncore.tables.ensemble.link import Link, Positive
from bnncore.tables.ensemble.student import ScaledStudentT

# The modules that older pickles name, and which no longer hold all that they did.
_FORMAT_1 = """
classes gaussian layers linalg memory mlp moments prediction storage tables transfer variational
laplace.batch laplace.factors laplace.network laplace.posterior laplace.spectral laplace.summary
laplace.tap laplace.curvature.diagonal laplace.curvature.full laplace.curvature.kronecker
laplace.curvature.lowrank laplace.curvature.qr regressor.estimator regressor.member
"""
_FORMAT_2 = """
arrays.memory arrays.transfer conversion jacobians.convolution jacobians.elementwise
jacobians.embedding jacobians.linear jacobians.rulebook likelihoods.class_prediction
likelihoods.drawn likelihoods.mixture likelihoods.prediction likelihoods.targets maths.linalg
models.convolution models.ensemble.fitted models.ensemble.heads models.ensemble.prior
models.ensemble.student models.layers models.layers.pbp models.layers.variational models.mlp
models.pbp.prior models.pbp.step models.pbp.trainer models.regressor.estimator
models.regressor.functions models.regressor.member models.sampler.chains models.sampler.density
models.sampler.diagnostics models.sampler.dynamics models.sampler.interface models.sampler.runs
models.sampler.target models.sampling models.tables.scaling operators.base operators.basis
operators.blocks operators.corrected operators.diagonal operators.eigenbasis operators.kronecker
operators.lowrank operators.qr operators.triangular
"""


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
    operators = {"QROperator": QRCurvature, "LowRankOperator": LowRankCurvature}
    forward_paths("bnncore", _FORMAT_1 + _FORMAT_2, **operators, EigenOperator=EigenCurvature)
