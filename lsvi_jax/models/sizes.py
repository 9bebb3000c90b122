"""The size limits of finite models, checked before anything large is made."""

from lsvi_jax.checks import whole_number

MAX_TABLE = 2**28  # entries of one table


def require_size(horizon: int, states: int, actions: int) -> None:
    if horizon * states * actions > MAX_TABLE:
        raise ValueError(
            f"horizon × states × actions is {horizon * states * actions:,}, above the limit of "
            f"{MAX_TABLE:,} for a finite model. Make it smaller, or write it as a Simulator"
        )


def require_entries(product: str, entries: int, limit: int = MAX_TABLE) -> None:
    if entries > limit:
        raise ValueError(f"{product} is {entries:,}, above the limit of {limit:,}. Make it smaller")


def checked_sizes(horizon: int, states: int, actions: int) -> tuple[int, int, int]:
    horizon, states = whole_number("horizon", horizon), whole_number("states", states)
    actions = whole_number("actions", actions)
    require_size(horizon, states, actions)
    return horizon, states, actions
