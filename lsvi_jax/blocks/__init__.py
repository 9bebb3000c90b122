"""What algorithms are made of: `Algorithm`, `Plan`, `Regression` and `backward_pass`."""

# The forms that `Regression.empty` chooses from.
from lsvi_jax.blocks import counted, dense, history, one_hot  # noqa: F401
