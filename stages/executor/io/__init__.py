"""The executor's end of the bus. Start with `service`, which gives the rest a thread of their own."""
