"""OpenAI's /v1/files and /v1/batches, and the work of running a batch."""
