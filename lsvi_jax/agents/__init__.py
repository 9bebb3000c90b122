"""Agents: they see features and data, never the true model."""
