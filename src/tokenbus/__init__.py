"""An LLM server for reasoning models whose stages are processes on NATS JetStream.

Every Python name is internal. docs/compatibility.md lists what is public.
"""

__version__ = "0.2.0"
