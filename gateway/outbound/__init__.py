"""Output's way to its client, for every dialect: whole or as events, and with ids to resume from."""
