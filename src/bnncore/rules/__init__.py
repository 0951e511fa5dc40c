"""One rule for each layer operation, from which a tap gets factored Jacobians."""
