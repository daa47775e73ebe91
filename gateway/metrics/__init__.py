"""/metrics: the heartbeats of all workers, gateways included, added up under vLLM's names.

No label holds text from a user, and no counter goes back when a worker leaves.
"""

from tokenbus.gateway.metrics.requests import RequestMetrics
from tokenbus.gateway.metrics.stages import StageMetrics

__all__ = ["RequestMetrics", "StageMetrics"]
