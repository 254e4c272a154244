"""Text in and out: chat templates, tokenizing, and a completion's text as its tokens arrive."""
