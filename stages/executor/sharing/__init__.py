"""The weights and the KV cache in memory that outlives an executor, and that its standby maps."""
