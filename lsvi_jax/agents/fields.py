"""What a program needs to declare an algorithm's fields and their valid ranges."""

from lsvi_jax.blocks.protocol import (
    ABOVE_ONE,
    ANY,
    COUNT,
    FRACTION,
    NON_NEGATIVE,
    OPEN_PROBABILITY,
    POSITIVE,
    PROBABILITY,
    REAL,
    Range,
    agent_class,
    checked,
    traced,
    traced_fields,
)

__all__ = [
    "ABOVE_ONE",
    "ANY",
    "COUNT",
    "FRACTION",
    "NON_NEGATIVE",
    "OPEN_PROBABILITY",
    "POSITIVE",
    "PROBABILITY",
    "REAL",
    "Range",
    "agent_class",
    "checked",
    "traced",
    "traced_fields",
]
