"""Connects a stage's logic, which takes messages and returns messages, to the bus."""
