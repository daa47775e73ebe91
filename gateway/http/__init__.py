"""HTTP for every API: the server, routing, access checks, JSON bodies and server-sent events."""
