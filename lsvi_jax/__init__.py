"""LSVI-UCB on linear MDPs in JAX: batched over seeds, instances and hyperparameters."""

import lazy_loader

__version__ = "0.3.0"

# The public names are listed in __init__.pyi.
__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name != "agents"]  # pyright: ignore[reportUnsupportedDunderAll]
