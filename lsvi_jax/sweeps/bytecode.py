"""What a function's code does, apart from how it is laid out in its file.

Bytecode is what really runs. Source may be missing, or edited since it was imported.
"""

import bisect
import dis
import functools
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any

# These come and go with line breaks, and with whether a name was imported in the same file.
_IDLE = {"NOP", "EXTENDED_ARG", "RESUME", "PUSH_NULL", "NOT_TAKEN"}
_ALIASES = {"LOAD_METHOD": "LOAD_ATTR", "LOAD_FAST_BORROW": "LOAD_FAST"}
_LAYOUT_NAMES = ("__doc__", "__firstlineno__", "__qualname__")


def _steps(code: CodeType) -> Iterator[tuple[dis.Instruction, str, Any]]:
    for step in dis.get_instructions(code):
        # Two instructions on one line may be fused, as in STORE_FAST_LOAD_FAST.
        parts = re.findall(r"(?:LOAD|STORE)_FAST(?:_BORROW)?", step.opname)
        if len(parts) == 2:
            for name, argument in zip(parts, step.argval, strict=True):
                yield step, _ALIASES.get(name) or name, argument
        elif step.opname not in _IDLE:
            argument = code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval
            yield step, _ALIASES.get(step.opname, step.opname), argument


def _constant(value: Any) -> Any:
    if isinstance(value, CodeType):
        return instructions(value)
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


def instructions(code: CodeType) -> str:
    """Return the signature and the instructions, without lines, offsets or docstrings."""
    steps = list(_steps(code))
    offsets, listed = [step.offset for step, _, _ in steps], []
    for step, name, argument in steps:
        if step.opcode in dis.hasjrel:
            listed.append((name, bisect.bisect_left(offsets, argument)))
        elif name == "STORE_NAME" and argument in _LAYOUT_NAMES:  # in the body of a local class
            listed.pop()
        else:
            listed.append((name, _constant(argument)))
    return repr((code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], listed))


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@functools.lru_cache(maxsize=1024)
def names(code: CodeType, *operations: str) -> list[str]:
    """Return the names that those operations use, here or in a function defined inside."""
    return sorted({x for inner in nested(code) for _, op, x in _steps(inner) if op in operations})
