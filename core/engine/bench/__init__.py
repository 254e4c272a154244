"""Measures an engine through `LLM.generate`, against the limits of the machine."""
