"""The table of cases."""

from bnn_conformance.cases import functions, likelihoods, posteriors, primitives, updates

CASES = [*primitives.CASES, *functions.CASES, *posteriors.CASES, *updates.CASES, *likelihoods.CASES]
