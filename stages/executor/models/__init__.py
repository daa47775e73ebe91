"""Model definitions: what a config means, where weights come from, and the forward pass."""
