"""Taking a torch model's Jacobians, and checking them."""
