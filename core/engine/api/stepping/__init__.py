"""How admitted requests get their tokens. `loop.py` gives each to a `Replica`, which runs the steps."""
