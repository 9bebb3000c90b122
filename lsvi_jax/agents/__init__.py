"""One file for each algorithm."""

from lsvi_jax.blocks import fields as fields
