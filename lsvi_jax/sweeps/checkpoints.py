"""Save a sweep's progress to its directory every few seconds."""

import time
from collections import defaultdict
from pathlib import Path

from lsvi_jax.results.config import Config
from lsvi_jax.results.directory import Directory
from lsvi_jax.results.pieces import Piece, join

SAVE_SECONDS = 10.0
_FILE_BYTES = 2**25


class Saver:
    """Keeps the newest piece of each chunk, and writes those that changed."""

    def __init__(self, directory: Directory, config: Config, owner: str, budget: int) -> None:
        self.directory, self.config, self.owner = directory, config, owner
        self.limit = min(_FILE_BYTES, budget // 8)
        # Chunks are known by their first run.
        self.unsaved: dict[int, Piece] = {}
        self.checkpoints: dict[int, Path] = {}
        self.finished_bytes, self.saved_at = 0, time.monotonic()

    def accept(self, piece: Piece) -> None:
        self.unsaved[int(piece.runs[0])] = piece
        if piece.done == self.config.episodes:
            self.finished_bytes += piece.nbytes
        if self.finished_bytes > self.limit or time.monotonic() - self.saved_at > SAVE_SECONDS:
            self.flush()

    def flush(self) -> None:
        batch, self.unsaved, self.finished_bytes = self.unsaved, {}, 0
        outdated = [self.checkpoints.pop(chunk) for chunk in batch if chunk in self.checkpoints]
        finished = defaultdict(list)
        for chunk, piece in sorted(batch.items()):
            if piece.done == self.config.episodes:
                finished[piece.kind].append(piece)
            else:
                self.checkpoints[chunk] = self.directory.save(piece, self.config, self.owner)
        for alike in finished.values():
            self.directory.save(join(alike), self.config, self.owner)
        for path in outdated:
            path.unlink(missing_ok=True)
        self.saved_at = time.monotonic()
