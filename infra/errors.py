"""The errors that a person should see as one line, and not as a traceback."""


class StartupError(Exception):
    """The server cannot start. The message is one line that says why and what to do."""

    exit_code = 1


class UsageError(StartupError):
    """The command line or a variable is wrong in itself, so trying again cannot help."""

    exit_code = 2
