"""Reads the bus for people: a request's history, the backlog, tailing and purging."""
