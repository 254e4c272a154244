"""The front: `LLM` and `AsyncLLM`, over one admission gate, one loop and one text pipeline."""
