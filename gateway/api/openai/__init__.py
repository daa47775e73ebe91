"""OpenAI's chat and text completions, with the fields that vLLM and SGLang add to them."""
