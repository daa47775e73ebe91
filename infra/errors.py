"""The errors that a person should see as one line, and not as a traceback."""


class StartupError(Exception):
    """The server cannot start. The message is one line that says why and what to do."""

    exit_code = 1


class UsageError(StartupError):
    """The command line or a variable is wrong in itself, so trying again cannot help."""

    exit_code = 2


class Problems(UsageError):
    """Several errors, which are shown together, a line each."""

    def __init__(self, errors: list[StartupError]) -> None:
        super().__init__(" ".join(map(str, errors)))
        self.errors = errors
        self.exit_code = max(error.exit_code for error in errors)

    @classmethod
    def of(cls, errors: list[StartupError]) -> StartupError:
        return errors[0] if len(errors) == 1 else cls(errors)
