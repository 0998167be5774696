"""OpenAI's completions and chat, with vLLM's extensions."""
