"""One suite of checks that holds every backend to the same answers.

Run ``python -m bnn_conformance --backend NAME``, or subclass `Suite` in your own tests.
"""

from bnn_conformance.suite import Suite

__all__ = ["Suite"]
