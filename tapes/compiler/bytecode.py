"""What the user's code does with a name, line by line, as far as its bytecode shows."""

import dis
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import CodeType

from tapes.compiler.lines import Place

_ADDING = {"append", "appendleft", "extend", "add", "update"}


def nested(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def lines_naming(codes: Iterable[CodeType], *names: str) -> Iterator[Place]:
    for place, line in _lines(codes):
        if all(any(each.argval == name for each in line) for name in names):
            yield place


def lines_reading(codes: Iterable[CodeType], name: str) -> Iterator[Place]:
    """Those that use `name` for more than counting in it, assigning to it or adding to it."""
    for place, line in _lines(codes):
        uses = [index for index, each in enumerate(line) if each.argval == name]
        adds = all(index + 1 < len(line) and _is_adding(line[index + 1]) for index in uses)
        stores = (each for each in line if each.opname.startswith("STORE_"))
        if not adds and not any(x.argval == name or x.opname == "STORE_SUBSCR" for x in stores):
            yield place


def _is_adding(instruction: dis.Instruction) -> bool:
    return isinstance(instruction.argval, str) and instruction.argval in _ADDING


def _lines(codes: Iterable[CodeType]) -> Iterator[tuple[Place, list[dis.Instruction]]]:
    for code in codes:
        lines = defaultdict(list)
        for each in dis.get_instructions(code):
            # A closure is handed a variable's cell, which reads nothing yet.
            if each.positions and each.positions.lineno and each.opname != "LOAD_CLOSURE":
                lines[each.positions.lineno].append(each)
        yield from (((code, number), line) for number, line in lines.items())
