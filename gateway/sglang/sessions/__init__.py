"""Sessions: the token ids of earlier turns, kept on the bus and put before a prompt."""
