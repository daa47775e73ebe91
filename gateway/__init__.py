"""The HTTP stage. `main` starts it, and each API in `api/` translates to and from the messages on the bus."""
