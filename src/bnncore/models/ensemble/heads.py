"""The records that stand for a `Link` in files of format 2, and in pickles of that release."""

from bnncore.backend.records import record
from bnncore.likelihoods import Heteroscedastic, Poisson
from bnncore.models.ensemble.link import Link, Positive
from bnncore.models.ensemble.student import ScaledStudentT


@record()
class RealHead:
    centre: float
    unit: float
    floor: float
    robust: bool = False
    constant: bool = False

    def link(self) -> Link:
        own = ScaledStudentT() if self.robust else Heteroscedastic()
        return Link(own, (None, Positive(self.floor)), self.centre, self.unit, 2 - self.constant)


@record()
class CountHead:
    unit: float

    def link(self) -> Link:
        return Link(Poisson(), (Positive(1e-12, self.unit),), varying=1)


@record()
class ClassHead:
    classes: int

    def link(self) -> Link:
        return Link.of_classes(self.classes)


HEADS = RealHead, CountHead, ClassHead
