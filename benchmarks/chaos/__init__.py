"""Kills and freezes a server's processes under load, and checks what its clients get."""
