"""`tokenbus bench`: fixed workloads against any OpenAI-compatible server, as its clients would see it."""

from tokenbus.infra.errors import StartupError


class BenchError(StartupError):
    """A run has no valid result. The message is one line that says why."""
