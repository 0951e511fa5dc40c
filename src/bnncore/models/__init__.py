"""Networks, layers and estimators that need no framework."""
