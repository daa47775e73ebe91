"""OpenAI's dialect, with the fields that vLLM and SGLang add to it."""
