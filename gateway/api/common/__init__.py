"""What the dialects share, and the routes that belong to all of them."""
