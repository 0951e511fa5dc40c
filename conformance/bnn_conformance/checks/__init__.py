"""The checks. None has a branch for a particular backend."""
