"""The compact notation for types, both ways.

    type    = atom { "*" | "@" placement }
    atom    = dtype [ "[" size,... "]" ] | "<" [name "="] type,... ">" | "(" [type] "->" type ")"
            | "{" type "}" "@" placement | "placement" | label

A name that is not an identifier, and a label that is not a capitalised one, is quoted as in JSON.
"""

import json
import re
from collections.abc import Callable
from typing import NoReturn, TypeVar

from fedweave.errors import ill_typed
from fedweave.types.classes import (
    DTYPES,
    AbstractType,
    FederatedType,
    FunctionType,
    Placement,
    PlacementType,
    SequenceType,
    StructType,
    TensorType,
    Type,
)
from fedweave.types.containers import Name

MAX_DEPTH = 100
MAX_LENGTH = 1 << 22

_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|\w+|->|\S', re.DOTALL)
_T = TypeVar("_T")


def quoted(name: str) -> str:
    plain = name.isidentifier() and re.fullmatch(r"\w+", name)
    return name if plain else json.dumps(name, ensure_ascii=not name.isprintable())


def write(type_: Type, indent: str | None = None) -> str:
    """The notation for `type_`: on one line, or over several if there is an `indent`."""
    match type_:
        case TensorType(shape=shape):
            sizes = ",".join("?" if size is None else str(size) for size in shape)
            return type_.dtype_name + (f"[{sizes}]" if shape else "")
        case StructType(elements):
            inner = None if indent is None else indent + "  "
            fields = [("" if n is None else f"{quoted(n)}=") + write(t, inner) for n, t in elements]
            if inner is None or not fields:
                return f"<{','.join(fields)}>"
            return "<\n" + ",\n".join(inner + field for field in fields) + f"\n{indent}>"
        case SequenceType(element):
            return write(element, indent) + "*"
        case FunctionType(parameter, result):
            return f"({write(parameter, indent) if parameter else ''} -> {write(result, indent)})"
        case FederatedType(member, placement, all_equal):
            text = write(member, indent)
            return f"{text}@{placement}" if all_equal else f"{{{text}}}@{placement}"
        case AbstractType(label):
            return quoted(label) if label[:1].isupper() else json.dumps(label)
    return "placement"


def parse(text: str) -> Type:
    if len(text) > MAX_LENGTH:
        raise ill_typed(ValueError)(
            f"The notation for a type has at most {MAX_LENGTH:,} characters, found {len(text):,}."
        )
    parser = _Parser(text)
    type_, _ = parser.type(0)
    parser.expect("")
    return type_


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.matches = _TOKEN.finditer(text)
        self.current, self.following = next(self.matches, None), next(self.matches, None)

    @property
    def token(self) -> str:
        return self.current[0] if self.current else ""

    def advance(self) -> str:
        token = self.token
        self.current, self.following = self.following, next(self.matches, None)
        return token

    def accept(self, token: str) -> bool:
        found = self.token == token
        if found:
            self.advance()
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            self.fail(repr(token) if token else "the end")

    def fail(self, expected: str) -> NoReturn:
        at = self.current.start() if self.current else len(self.text)
        found = repr(self.token[:40]) if self.token else "the end"
        raise ill_typed(ValueError)(
            f"Cannot read the type {self.text[max(at - 60, 0) : at + 60]!r}: "
            f"expected {expected} at character {at + 1}, found {found}."
        )

    def type(self, depth: int) -> tuple[Type, int]:
        """The next type, and the depth of its deepest part."""
        self.limit(depth)
        type_, deepest = self.atom(depth)
        while self.token in ("*", "@"):
            self.limit(deepest := deepest + 1)
            if self.accept("*"):
                type_ = SequenceType(type_)
            else:
                type_ = FederatedType(type_, self.placement(), all_equal=True)
        return type_, deepest

    def limit(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            self.fail(f"at most {MAX_DEPTH} levels of nesting")

    def atom(self, depth: int) -> tuple[Type, int]:
        if self.accept("<"):
            fields = self.items(lambda: (self.name(), *self.type(depth + 1)), ">")
            deepest = max((reach for _, _, reach in fields), default=depth)
            return StructType((name, type_) for name, type_, _ in fields), deepest
        if self.accept("("):
            parameter, reach = (None, depth) if self.token == "->" else self.type(depth + 1)
            self.expect("->")
            result, deepest = self.type(depth + 1)
            self.expect(")")
            return FunctionType(parameter, result), max(reach, deepest)
        if self.accept("{"):
            member, deepest = self.type(depth + 1)
            self.expect("}")
            return FederatedType(member, self.placement(), all_equal=False), deepest
        if self.accept("placement"):
            return PlacementType(), depth
        if self.token[:1].isupper() or self.token[:1] == '"':
            return AbstractType(self.word()), depth
        if self.token not in DTYPES:
            self.fail(f"a type, such as {', '.join(DTYPES)}")
        dtype = self.advance()
        return TensorType(dtype, self.items(self.size, "]") if self.accept("[") else ()), depth

    def items(self, item: Callable[[], _T], close: str) -> list[_T]:
        found: list[_T] = []
        while not self.accept(close):
            if found and not self.accept(","):
                self.fail(f"',' or {close!r}")
            found.append(item())
        return found

    def name(self) -> Name:
        if not self.following or self.following[0] != "=":
            return None
        name = self.word()
        self.expect("=")
        return name

    def word(self) -> str:
        try:
            word = self.token if self.token.isidentifier() else json.loads(self.token)
        except ValueError:
            word = None
        if not isinstance(word, str):
            self.fail("an identifier or a name in double quotes")
        self.advance()
        return word

    def size(self) -> int | None:
        if self.accept("?"):
            return None
        if not re.fullmatch(r"[0-9]{1,19}", self.token):
            self.fail("a size or '?'")
        return int(self.advance())

    def placement(self) -> Placement:
        self.expect("@")
        if self.token not in Placement.__members__:
            self.fail("SERVER or CLIENTS")
        return Placement[self.advance()]
