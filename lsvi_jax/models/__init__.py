"""What a model is, in NumPy: finite or simulated, and its exact values."""
