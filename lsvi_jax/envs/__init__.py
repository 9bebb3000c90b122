"""The bundled problems."""

from lsvi_jax.envs.problems import combination_lock, deep_sea, random_linear, river_swim

__all__ = ["combination_lock", "deep_sea", "random_linear", "river_swim"]
