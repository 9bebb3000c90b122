"""Comparisons of agents, each tuned on its own grid, on several problems."""
