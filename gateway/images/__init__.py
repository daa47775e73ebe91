"""Images in requests. Dialects give their URLs, and a request leaves the gateway with their bytes."""
