"""Finite models from .npz files that hold a constructor's arguments under their names."""

import inspect
from pathlib import Path
from typing import Any

import numpy as np

from lsvi_jax.models.finite import LinearMDP, from_tables


def from_npz(path: Path, **overrides: Any) -> LinearMDP:
    with path.open("rb") as file:
        try:
            with np.load(file, allow_pickle=False) as archive:
                arguments: dict[str, Any] = dict(archive)
        except Exception as error:  # a damaged zip can raise almost anything
            raise ValueError(
                f"{path} is not a readable .npz file of numeric arrays. Save it with "
                "numpy.savez(path, name=array, ...), leaving out arguments that are None"
            ) from error
    make = from_tables if "transitions" in arguments else LinearMDP
    for name in ("horizon", "reward_noise", "layout"):
        if name in arguments and arguments[name].size == 1:
            value = arguments[name].item()
            arguments[name] = value.decode() if isinstance(value, bytes) else value
    arguments |= overrides
    accepted = inspect.signature(make).parameters
    missing = [k for k, p in accepted.items() if p.default is p.empty and k not in arguments]
    unknown = [name for name in arguments if name not in accepted]
    if missing or unknown:
        raise ValueError(
            f"{path} {'lacks ' + ', '.join(missing) if missing else 'has unknown arrays'}: it "
            f"holds {', '.join(arguments) or 'nothing'}. It needs features, transition_factors and "
            "reward_weights, or transitions and rewards, and may add initial, horizon and "
            "reward_noise (for tables, features and layout too)"
        )
    try:
        model = make(**arguments)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from error
    model._source = path.name
    return model
