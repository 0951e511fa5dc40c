"""What the estimators for tables share: reading the data, standardising it, and their state."""
