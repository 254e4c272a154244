"""The forms in which models call tools: how each is read from a reply, and its grammar."""
