"""The host's bookkeeping for the KV cache: its blocks, the prefix cache, windows and recurrent states."""
