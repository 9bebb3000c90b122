"""A tuning's directory. It stores each batch's losses, from which the path is replayed exactly."""

import json
import os
import time
from pathlib import Path
from typing import Any

import numpy as np

from lsvi_jax.results.config import (
    FORMAT_VERSION,
    Config,
    differences,
    require_known_format,
    strict_json,
)
from lsvi_jax.results.directory import DESCENT, atomic
from lsvi_jax.tuning.estimator import Values

_SAVE_SECONDS = 2.0
_CODE = "env_code"


class Journal:
    """`config` describes the models and the agent as a sweep's does, and `settings` the rest."""

    def __init__(
        self, out: str | os.PathLike[str], config: Config, settings: dict[str, Any], same_code: bool
    ) -> None:
        self.directory = Path(out).expanduser()
        if self.directory.exists() and not self.directory.is_dir():
            raise ValueError(f"{self.directory} is a file; the output must be a directory")
        self._path, self._same_code = self.directory / DESCENT, same_code
        self._config, self._settings = config, settings
        self._points, self._losses = self._stored()
        self._unsaved, self._saved_at = True, 0.0
        self.directory.mkdir(parents=True, exist_ok=True)

    def _refuse(self, faults: list[str], remedy: str = "") -> None:
        if faults:
            raise ValueError(
                f"{self.directory} holds a different tuning: {'; '.join(faults[:5])}. Choose "
                f"another directory{remedy}"
            )

    def _stored(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        if not self._path.exists():
            return [], []
        try:
            with self._path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
                arrays = dict(archive)
            version = int(arrays["format_version"])
        except (PermissionError, MemoryError):
            raise
        except Exception as error:  # a flipped bit in a zip's headers can raise almost anything
            raise ValueError(
                f"{self._path} is damaged ({error}). Delete it to start again"
            ) from error
        require_known_format(version, self._path)
        config = Config.from_json(str(arrays["config"]), self._path)
        settings, blank = json.loads(str(arrays["settings"])), {_CODE: None}
        before, now = (_as_given(x) | blank for x in (settings, self._settings))
        self._refuse(self._config.differences(config) + differences(before, now))
        if not self._same_code:
            edited = settings[_CODE] != self._settings[_CODE]
            self._refuse(
                self._config.edits(config) + ["the code or data behind env has changed"] * edited,
                " or, if the results cannot have changed, pass same_code=True (--same-code) once",
            )
        return list(arrays["points"]), list(arrays["losses"])

    def replayed(self, iteration: int, point: Values) -> np.ndarray | None:
        """Return the stored losses of an iteration, which must have been at this point."""
        if iteration >= len(self._losses):
            return None
        if not np.allclose(self._points[iteration], _flat(point), rtol=1e-6, atol=1e-12):
            self._refuse([f"its optimizer was elsewhere at iteration {iteration}"])
        return self._losses[iteration]

    def add(self, point: Values, losses: np.ndarray) -> None:
        self._points.append(_flat(point))
        self._losses.append(losses)
        self._unsaved = True
        if time.monotonic() - self._saved_at > _SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        if not self._unsaved or not self._losses:
            return
        if len(self._stored()[1]) <= len(self._losses):  # another process may be at work here
            with atomic(self._path) as temporary, temporary.open("wb") as file:
                np.savez(
                    file,
                    format_version=FORMAT_VERSION,
                    config=self._config.to_json(),
                    settings=strict_json(self._settings),
                    points=np.array(self._points),
                    losses=np.array(self._losses),
                )
        self._unsaved, self._saved_at = False, time.monotonic()


def _flat(point: Values) -> np.ndarray:
    return np.concatenate([np.ravel(value) for value in point.values()])


def _as_given(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings under the names of `tune`'s arguments, for a message."""
    others = {name: x for name, x in settings.items() if name != "iterations"}
    return {"budget": settings["iterations"] * settings["batch"]} | others
