"""The one kind of error that a person, not a traceback, should see."""


class StartupError(Exception):
    """The server cannot start. The message is one line that says why and what to do."""
