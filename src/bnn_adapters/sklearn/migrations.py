"""What turns pickled estimators of format 2 into today's."""

from bnn_adapters.sklearn.base import BayesianEstimator
from bnncore.backend.pickles import State, migration


@migration(BayesianEstimator)
def _(state: State) -> State:
    if "weighting" in state:
        return state
    added = {"bounds": None, "exposure": None} if "resolution" in state else {}
    return state | added | {"weighting": "relative"}
