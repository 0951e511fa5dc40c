"""Checks that tell the author of an extension whether it is right.

Each raises an `AssertionError` that names the fault, so it can be the body of a test.
"""

from bnn_conformance.extensions.likelihoods import check_likelihood
from bnn_conformance.extensions.structures import check_structure
from bnn_conformance.extensions.taps import check_layer_rule, check_tap

__all__ = ["check_layer_rule", "check_likelihood", "check_structure", "check_tap"]
