"""Reads the settings whose values have a syntax of their own. Each reader raises UsageError."""
