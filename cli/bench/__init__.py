"""`tokenbus bench`: fixed workloads against any OpenAI-compatible server, as its clients would see it."""


class BenchError(Exception):
    """A run has no valid result. The message is one line that says why."""
