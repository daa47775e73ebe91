"""Processes on one machine: the supervisor, the embedded broker, signals and probes."""
