"""Turns image tiles into the vectors that take their positions. A family of vision models is a `Tower`."""
