"""All checks as one pytest class."""

from collections.abc import Callable

import pytest

from bnn_conformance.checks.errors import ErrorChecks
from bnn_conformance.checks.layers import LayerChecks
from bnn_conformance.checks.posteriors import PosteriorChecks
from bnn_conformance.checks.values import ValueChecks
from bnn_conformance.target import Target, open_backend


class Suite(ValueChecks, ErrorChecks, PosteriorChecks, LayerChecks):
    """Subclass this as ``TestSomething``, and set `backend` and perhaps `device`.

    A backend that is not usable is an error, never a skip.
    """

    backend: str
    device: str | None = None

    @pytest.fixture(params=["float32", "float64"])
    def on(self, request: pytest.FixtureRequest) -> Target:
        opened = open_backend(self.backend, self.device)
        if request.param in opened.lacks:
            pytest.skip(f"the backend lacks {request.param}")
        properties: Callable[[tuple[str, object]], None] = request.node.user_properties.append
        properties(("dtype", request.param))
        return Target(opened, request.param, lambda name, value: properties((name, value)))
