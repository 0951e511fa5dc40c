"""Checks that tell the author of an extension whether it is right."""
