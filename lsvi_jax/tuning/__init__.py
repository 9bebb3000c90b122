"""Gradients of expected regret, and an optax loop that follows them."""
