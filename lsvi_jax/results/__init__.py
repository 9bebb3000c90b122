"""The dataset of a sweep, its files, statistics and plots. Nothing here needs JAX."""
