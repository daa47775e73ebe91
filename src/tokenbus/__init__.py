"""An LLM server for reasoning models whose stages are processes on NATS JetStream.

The public surface is the `tokenbus` command and its HTTP routes. Every Python name is internal.
"""

__version__ = "0.1.0"
