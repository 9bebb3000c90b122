"""One run: where an agent meets a model, and what is written down of it."""
