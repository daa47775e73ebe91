"""The models that a gateway serves: a `Pipeline` for each, and how they are found, checked and controlled."""
