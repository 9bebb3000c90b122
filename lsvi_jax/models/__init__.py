"""Finite and simulated models as pytrees: reading them, playing them, and their exact values."""
