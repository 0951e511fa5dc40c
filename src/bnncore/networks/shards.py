"""A model's summary when each of several workers holds some of the batches."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from bnncore.curvature.base import Structure
from bnncore.networks.fitting import READS_TWICE, Settings, summarize_model, summarize_more
from bnncore.networks.labelled import Pass
from bnncore.networks.stream import Stream
from bnncore.networks.tap import Tap
from bnncore.posterior.stages import for_sending, in_stages
from bnncore.posterior.summary import Summary

Total = Callable[[Callable[[], Summary | None]], Summary]


def summarize_shared(
    tap: Tap, batches: Stream, settings: Settings, total: Total, epsilon: float
) -> Summary:
    """The summary of all workers' batches, for a model that works to the precision `epsilon`.

    Every worker calls this with the same structures. Once per pass, `total` runs a function that
    gives this worker's summary, or None if it has no rows, and returns the sum over all workers.
    """
    structures = settings._structures({})

    def first(own: Mapping[str, Structure]) -> Summary | None:
        if any(structure.passes > 1 for structure in structures.values()):
            with tap.evaluating():
                batches.keep(tap)
        return summarize_model(tap, batches, replace(settings, structure=own))

    def more(earlier: Summary) -> Summary | None:
        summary = summarize_more(tap, batches, earlier, settings)
        return summary and for_sending(summary)

    def further(earlier: Summary) -> Summary:
        found = total(lambda: more(earlier))
        Pass(None, earlier.totals)._require_same(Pass(None, found.totals), epsilon, READS_TWICE)
        return found

    return in_stages(structures, lambda own: total(lambda: first(own)), further)
