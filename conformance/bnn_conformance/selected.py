"""The class that the command line points at each backend in turn."""

from bnn_conformance import suite


class TestConformance(suite.Suite):
    """The runner sets `backend` and `device` before each run."""
