"""Laplace posteriors for the models of a framework, which a `Tap` connects to the core."""
