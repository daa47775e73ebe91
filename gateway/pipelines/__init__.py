"""The models that a gateway serves, a `Pipeline` for each, and how it watches and steers them."""
