"""The protocol that an algorithm follows, its building blocks, and the built-in algorithms."""
