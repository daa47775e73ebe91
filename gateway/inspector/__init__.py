"""The inspector page at /ui, and the internal routes that feed it."""
