"""The public boundary, memory limits, transfer between backends, and progress bars."""
