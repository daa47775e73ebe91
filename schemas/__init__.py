"""The messages on the bus and their codec. Imports nothing else of tokenbus."""
