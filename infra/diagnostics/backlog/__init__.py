"""Where work waits, stage by stage, and which stage is the bottleneck. It takes and stores no message.

meter = Meter(bus, membership)
report = await meter.measure()                  # now; call it again and again
report = await look_back(bus, since, until)     # a past window, from the logs alone
"""

from tokenbus.infra.diagnostics.backlog.meter import Meter
from tokenbus.infra.diagnostics.backlog.past import look_back
from tokenbus.infra.diagnostics.backlog.report import Bottleneck, Lane, Report, StageLoad

__all__ = ["Bottleneck", "Lane", "Meter", "Report", "StageLoad", "look_back"]
