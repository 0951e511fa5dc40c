"""Taking a JAX model's Jacobians, and checking them."""
