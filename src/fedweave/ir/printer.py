"""Expressions as text: `(arg -> (let v0=arg.f(arg.x),v1=arg.f(v0) in v1))`."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from fedweave.ir.expressions import (
    Block,
    Call,
    Expression,
    Intrinsic,
    Kernel,
    Lambda,
    Literal,
    Selection,
    Tuple,
    Variable,
    parts,
    walk,
)
from fedweave.types import StructType, field_path
from fedweave.types.notation import quoted

_Pieces = Iterator[str | Expression]
_SHOWN_ITEMS = 8


def show(root: Expression) -> str:
    """Variables are numbered as they appear. A function that recurs is `f0:(...)`, then `f0`."""
    printer = _Printer(root)
    text: list[str] = []
    stack = [printer.pieces(root)]
    while stack:
        piece = next(stack[-1], None)
        if piece is None:
            stack.pop()
        elif isinstance(piece, str):
            text.append(piece)
        else:
            stack.append(printer.pieces(piece))
    return "".join(text)


class _Printer:
    def __init__(self, root: Expression) -> None:
        self.uses = Counter(part for expression in walk(root) for part in parts(expression))
        self.names: dict[Expression, str] = {}
        self.counts: Counter[str] = Counter()

    def name(self, expression: Expression, stem: str) -> str:
        number = self.counts[stem]
        self.counts[stem] += 1
        self.names[expression] = stem if (stem, number) == ("arg", 0) else f"{stem}{number}"
        return self.names[expression]

    def pieces(self, expression: Expression) -> _Pieces:
        match expression:
            case _ if expression in self.names:
                yield self.names[expression]
            case Variable():
                yield self.name(expression, "outer")
            case Literal(value, type_):
                small = value.size <= _SHOWN_ITEMS
                yield _literal(value) if small else f"constant({type_})"
            case Tuple(elements, layout):
                names = layout.names if layout else [None] * len(elements)
                labels = ("" if name is None else f"{quoted(name)}=" for name in names)
                yield from ("<", *_listed(zip(labels, elements, strict=True)), ">")
            case Selection(Expression(type=StructType(names=names)) as source, index):
                yield from (source, field_path("", names[index], index))
            case Lambda(parameter, body):
                if self.uses[expression] > 1:
                    yield f"{self.name(expression, 'f')}:"
                taken = self.name(parameter, "arg") if parameter else ""
                yield from (f"({taken} -> ", body, ")")
            case Call(function, argument):
                yield from (function, "(", argument or "", ")")
            case Block(bindings, result):
                yield "(let "
                yield from _listed((f"{self.name(v, 'v')}=", value) for v, value in bindings)
                yield from (" in ", result, ")")
            case Intrinsic(name, _, options):
                yield name + (f"[{','.join(map(str, options))}]" if options else "")
            case Kernel(function):
                yield function.name


def _listed(items: Iterable[tuple[str, Expression]]) -> _Pieces:
    for index, (label, expression) in enumerate(items):
        yield ("," if index else "") + label
        yield expression


def _literal(value: np.typing.NDArray[np.generic]) -> str:
    if value.ndim:
        return f"[{','.join(_literal(value[index, ...]) for index in range(len(value)))}]"
    return repr(value[()]) if value.dtype == object else str(value[()])
