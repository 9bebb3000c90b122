"""Finite models from .npz files that hold a constructor's arguments under their names."""

import inspect
import io
import re
from pathlib import Path
from typing import Any

import numpy as np

from lsvi_jax.models.finite import LinearMDP, from_tables
from lsvi_jax.models.switching import Switching, switching

# The arrays that scipy.sparse.save_npz writes.
_INDICES = ("indices", "indptr", "row", "col", "coords", "offsets")
_SPARSE = ("data", *_INDICES, "shape", "format", "_is_array")
_NUMBERED = re.compile(r"(.+?)_(\d+)(_[a-z]+)?")  # rewards_1, transitions_1_data


def from_npz(path: Path, **overrides: Any) -> LinearMDP | Switching:
    with path.open("rb") as file:
        try:
            with np.load(file, allow_pickle=False) as archive:
                arrays: dict[str, Any] = dict(archive)
        except Exception as error:  # a damaged zip can raise almost anything
            raise ValueError(
                f"{path} is not a readable .npz file of numeric arrays. Save it with "
                "numpy.savez(path, name=array, ...), leaving out arguments that are None, and a "
                "CSR matrix as transitions_data, transitions_indices, transitions_indptr and "
                "transitions_shape"
            ) from error
    changes = "at" in arrays | overrides or any(map(_NUMBERED.fullmatch, arrays))
    model = (_switching if changes else _model)(str(path), arrays, overrides)
    model._source = path.name
    return model


def _switching(where: str, arrays: dict[str, Any], overrides: dict[str, Any]) -> Switching:
    """An array whose name has a number belongs to that model, and any other to them all."""
    shared, own = {}, {}
    for name, array in arrays.items():
        if match := _NUMBERED.fullmatch(name):
            own.setdefault(int(match[2]), {})[match[1] + (match[3] or "")] = array
        else:
            shared[name] = array
    overrides = dict(overrides)
    at = overrides.pop("at", shared.pop("at", None))
    if at is None or sorted(own) != list(range(max(2, len(own)))):
        raise ValueError(
            f"{where} holds {', '.join(arrays)}. A switching model needs `at`, and the arrays that "
            "change once for each model, numbered from 0: rewards_0, rewards_1, …"
        )
    models = [_model(f"{where}, model {i}", shared | own[i], overrides) for i in sorted(own)]
    try:
        return switching(models, at)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{where}: {error}") from error


def _model(where: str, arrays: dict[str, Any], overrides: dict[str, Any]) -> LinearMDP:
    arguments = dict(arrays)
    for name, prefix in (
        ("transitions", "transitions_"),
        ("rewards", "rewards_"),
        ("transitions", ""),
    ):
        if f"{prefix}data" in arguments and name not in arguments:
            parts = {k: arguments.pop(prefix + k) for k in _SPARSE if prefix + k in arguments}
            arguments[name] = _sparse(f"{where}: the sparse {name}", parts)
    make = LinearMDP if "transition_factors" in arguments else from_tables
    arguments |= overrides
    accepted = inspect.signature(make).parameters
    missing = [k for k, p in accepted.items() if p.default is p.empty and k not in arguments]
    unknown = [name for name in arguments if name not in accepted]
    if missing or unknown:
        raise ValueError(
            f"{where} {'lacks ' + ', '.join(missing) if missing else 'has unknown arrays'}: it "
            f"holds {', '.join(arguments) or 'nothing'}. It needs features, transition_factors and "
            "reward_weights, or transitions and rewards, and may add initial, horizon, available "
            "and reward_noise (for tables, features and layout too)"
        )
    try:
        return make(**arguments)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{where}: {error}") from error


def _sparse(what: str, parts: dict[str, Any]) -> Any:
    from scipy.sparse import load_npz

    buffer, usual = io.BytesIO(), "csr" if "indptr" in parts else "coo"
    complete: dict[str, Any] = {"format": usual} | parts | {"_is_array": True}
    np.savez(buffer, **complete)
    buffer.seek(0)
    try:
        matrix = load_npz(buffer)
        if "indptr" in parts:
            matrix.check_format(full_check=True)  # scipy's loops trust the indices
    except Exception as error:  # missing or mismatched arrays can raise almost anything
        raise ValueError(
            f"{what} cannot be made of {', '.join(parts)} ({error}). They need data, indices, "
            "indptr and shape (CSR), or data, row, col and shape (COO)"
        ) from error
    return matrix
