"""`engine serve`: OpenAI's HTTP API, as a thin front over `AsyncLLM`."""
