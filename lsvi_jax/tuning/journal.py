"""A tuning's directory. It stores each batch's losses, from which the path is replayed exactly."""

import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from lsvi_jax.results.config import (
    FORMAT_VERSION,
    CodeAt,
    Config,
    differences,
    refuse,
    require_known_format,
    strict_json,
)
from lsvi_jax.results.directory import DESCENT, atomic
from lsvi_jax.results.pieces import opened_npz
from lsvi_jax.sweeps.replay import FEW, is_rounding
from lsvi_jax.tuning.estimator import Values

_SAVE_SECONDS = 2.0


def read_journal(path: Path) -> tuple[Config, dict[str, Any], dict[str, np.ndarray]]:
    """Return the configuration, the settings and the arrays of a descent.npz."""
    with opened_npz(path, ". Delete it to start again") as archive:
        arrays, version = dict(archive), int(archive["format_version"])
    require_known_format(version, path)
    settings = json.loads(str(arrays["settings"]))
    settings.pop("env_code", None)  # format 2's digest of bytecode
    return Config.from_json(str(arrays["config"]), path), settings, arrays


def begun(out: str | os.PathLike[str] | None) -> tuple[Config | None, dict[str, Any]]:
    """Return the configuration and the settings of the tuning in a directory, if it has one."""
    path = None if out is None else Path(out).expanduser() / DESCENT
    return read_journal(path)[:2] if path and path.exists() else (None, {})


class Journal:
    """`config` describes the problems and the agent as a sweep's does, and `settings` the rest.

    `models_at(point)` describes the problems elsewhere on the path, which shows an edit to env.
    Without `code_at` the code is taken on trust. If its digests say nothing, some iterations
    must come out the same when they are played again.
    """

    def __init__(
        self,
        out: str | os.PathLike[str],
        config: Config,
        settings: dict[str, Any],
        code_at: CodeAt | None,
        models_at: Callable[[Values], object],
    ) -> None:
        self.directory = Path(out).expanduser()
        if self.directory.exists() and not self.directory.is_dir():
            raise ValueError(f"{self.directory} is a file; the output must be a directory")
        self._path, self._config, self._settings = self.directory / DESCENT, config, settings
        self._models_at, (stored, doubted) = models_at, self._stored(code_at)
        self._points, self._losses = (list(stored.get(k, ())) for k in ("points", "losses"))
        self._last_models = stored.get("last_models") if code_at else None
        self._end = stored.get("end")
        count = len(self._losses) * doubted
        spaced = np.linspace(count - 1, 0, min(count, max(2, -(-FEW // settings["batch"]))))
        self._doubted: set[int] = set(spaced.round().astype(int).tolist())
        self._differs: list[np.ndarray] = []
        self._last: Values = {}
        self._unsaved, self._saved_at = True, 0.0
        self.directory.mkdir(parents=True, exist_ok=True)

    def _stored(self, code_at: CodeAt | None) -> tuple[dict[str, np.ndarray], bool]:
        if not self._path.exists():
            return {}, False
        config, settings, arrays = read_journal(self._path)
        also = differences(_as_given(settings), _as_given(self._settings))
        return arrays, bool(self._config.require_same(config, self.directory, code_at, also))

    def losses(self, iteration: int, point: Values, play: Callable[[], np.ndarray]) -> np.ndarray:
        """Return the losses of an iteration at this point: those stored, or else `play`'s."""
        if iteration == len(self._losses):
            self._add(point, play())
            return self._losses[-1]
        if not np.allclose(self._points[iteration], flat(point), rtol=1e-6, atol=1e-12):
            refuse(self.directory, [f"its optimizer was elsewhere at iteration {iteration}"])
        if iteration == len(self._losses) - 1:
            # The stored point itself, since a replayed one may differ in its last digits.
            self._last = unflat(self._points[iteration], point)
            if self._last_models is not None:
                then, now = json.loads(str(self._last_models)), self._models_at(self._last)
                if differences({"model": then}, {"model": now}):
                    refuse(self.directory, ["the code or data behind env has changed"])
        if iteration in self._doubted:
            self._confirm(iteration, play())
        return self._losses[iteration]

    def _confirm(self, iteration: int, losses: np.ndarray) -> None:
        """Take a doubted iteration's losses as they come out now. After the last, decide."""
        stored = self._losses[iteration]
        gap = 1e-6 * np.nanmax(np.abs(stored), initial=0)
        self._differs.append(~np.isclose(losses, stored, 1e-5, gap, equal_nan=True))
        if self._doubted == {iteration}:
            differs = np.concatenate(self._differs)
            if not is_rounding(differs, np.arange(len(differs)) // len(losses)):
                self._config.require_replayed(self.directory, {"": differs})
        self._doubted.remove(iteration)

    def end(self, point: Values) -> Values:
        """Return the end that the stored evaluation judged, if `point` is that but for rounding."""
        same = self._end is not None and np.allclose(self._end, flat(point), 1e-6, 1e-12)
        return unflat(np.asarray(self._end), point) if same else point

    def _add(self, point: Values, losses: np.ndarray) -> None:
        self._points.append(flat(point))
        self._losses.append(losses)
        self._last, self._unsaved = point, True
        if time.monotonic() - self._saved_at > _SAVE_SECONDS:
            self.save()

    def save(self, **finished: Any) -> None:
        """Write what is new. `finished` are the further arrays of a descent that has ended."""
        if not (self._unsaved or finished) or not self._last or self._doubted:
            return
        # Another process may be at work here.
        if len(self._stored(None)[0].get("losses", ())) <= len(self._losses):
            with atomic(self._path) as temporary, temporary.open("wb") as file:
                np.savez(
                    file,
                    format_version=FORMAT_VERSION,
                    config=self._config.to_json(),
                    settings=strict_json(self._settings),
                    points=np.array(self._points),
                    losses=np.array(self._losses),
                    last_models=strict_json(self._models_at(self._last)),
                    **finished,
                )
        self._unsaved, self._saved_at = False, time.monotonic()


def flat(point: Values) -> np.ndarray:
    return np.concatenate([np.ravel(value) for value in point.values()])


def unflat(numbers: np.ndarray, like: Values) -> Values:
    parts = np.split(numbers, np.cumsum([np.size(x) for x in like.values()])[:-1])
    return {k: part.reshape(np.shape(x)) for (k, x), part in zip(like.items(), parts, strict=True)}


def _as_given(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings under the names of `tune`'s arguments, for a message."""
    others = {name: x for name, x in settings.items() if name != "iterations"}
    return {"budget": settings["iterations"] * settings["batch"]} | others
