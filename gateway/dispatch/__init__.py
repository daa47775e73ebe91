"""Open requests, from admission to their end. Start with `dispatcher`, and `state` for a single request."""
