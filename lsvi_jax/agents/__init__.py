"""One file for each algorithm."""

from lsvi_jax.agents import fields as fields
