"""SGLang's native API: /generate and sessions."""
