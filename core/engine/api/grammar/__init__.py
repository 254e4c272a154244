"""Structured output, on llguidance. The front holds each grammar's state, and a worker gets only masks."""
