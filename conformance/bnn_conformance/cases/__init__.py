"""The table of cases."""

from bnn_conformance.cases import functions, likelihoods, posteriors, primitives

CASES = [*primitives.CASES, *functions.CASES, *posteriors.CASES, *likelihoods.CASES]
