"""Where a gateway's accounts go, as its settings say."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from tokenbus.gateway.evidence.account import Account
from tokenbus.gateway.evidence.request_log import RequestLog
from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.schemas.timeline import Timeline

if TYPE_CHECKING:
    from tokenbus.gateway.evidence.spans import Spans

PARTING_SECONDS = 1.0


class Witness:
    def __init__(self, settings: Settings) -> None:
        """Raises StartupError."""
        logs = settings.enable_log_requests or settings.request_log is not None
        if settings.log_prompts and not logs:
            raise StartupError("--log-prompts needs --enable-log-requests or --request-log.")
        self.prompt_room = settings.max_log_len if settings.log_prompts else 0
        self._spans = _spans(settings.otlp_traces_endpoint) if settings.otlp_traces_endpoint else None
        self._log = RequestLog(settings.request_log) if logs else None
        self.listens = logs or self._spans is not None

    def tell(self, account: Account, timeline: Timeline, headers: Mapping[str, str]) -> None:
        if self._spans is not None:
            account.trace_id = self._spans.write(account, timeline, headers)
        if self._log is not None:
            self._log.write(account)

    def close(self) -> None:
        for outlet in (self._log, self._spans):
            if outlet is not None:
                outlet.close(PARTING_SECONDS)


def _spans(endpoint: str) -> "Spans":
    try:
        from tokenbus.gateway.evidence.spans import Spans

        return Spans(endpoint)
    except ImportError as error:
        raise StartupError(
            f"--otlp-traces-endpoint needs OpenTelemetry, and {error.name} is missing. "
            "Install tokenbus with its `otel` extra: pip install '.[otel]' in its folder."
        ) from None
