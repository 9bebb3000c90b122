"""The one way in which batches of runs are carried out, for sweeps and tuning alike."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from lsvi_jax.backends.layouts import LAYOUTS
from lsvi_jax.checks import whole_number
from lsvi_jax.results.pieces import Piece
from lsvi_jax.sweeps.request import Request
from lsvi_jax.sweeps.schedule import Group, make_groups, run_to_end
from lsvi_jax.sweeps.workers import Cluster, Threads, cluster_failures


@dataclasses.dataclass(frozen=True)
class Resources:
    """Where runs are done, and in how much memory: the arguments of `sweep` with these names."""

    max_memory: int | None = None
    client: Any = None
    layout: str | None = None
    device: str | None = None

    def __post_init__(self) -> None:
        if self.layout not in (None, *LAYOUTS):
            raise ValueError(f"layout must be one of {', '.join(LAYOUTS)}, not {self.layout!r}")
        if self.device not in (None, "cpu", "gpu"):
            raise ValueError(f"device must be 'cpu' or 'gpu', not {self.device!r}")
        if self.max_memory is not None:
            limit = whole_number("max_memory", self.max_memory, high=2**62)
            object.__setattr__(self, "max_memory", limit)


class Driver:
    """Lays out a request's runs when it is made, and then runs them once."""

    def __init__(
        self,
        request: Request,
        resources: Resources,
        *,
        saved: bool,
        lay_out: Callable[..., list[Group]] = make_groups,
    ) -> None:
        client, device = resources.client, resources.device
        self._request, self._client, self._saved = request, client, saved
        with cluster_failures(client, saved=saved):
            local = client is None
            self.workers = Threads(request, device) if local else Cluster(request, client, device)
        self.budget = resources.max_memory or max(1, self.workers.machine.memory)
        self.groups = lay_out(request, self.workers, resources.layout, self.budget)

    def run(
        self, pieces: Iterable[Piece], accept: Callable[[Piece], None], count: Callable[[int], Any]
    ) -> None:
        with cluster_failures(self._client, saved=self._saved):
            run_to_end(self._request, self.groups, pieces, self.workers, accept, count)
