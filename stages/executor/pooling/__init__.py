"""The engine for models that give one vector for each input, and generate nothing."""
