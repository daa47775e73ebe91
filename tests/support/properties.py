"""How many examples a property test tries."""

from hypothesis import HealthCheck, settings

from tests.support.servers import THOROUGH


def tried(examples):
    """The same ones on every run, unless TOKENBUS_TEST_FUZZ asks for more."""
    return settings(
        max_examples=examples * THOROUGH,
        derandomize=THOROUGH == 1,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
