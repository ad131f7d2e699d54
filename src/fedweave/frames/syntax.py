"""The syntax of an expression over columns, such as `age >= 18 and sex == 'male'`.

Python's parser only arranges the tokens: it never sees a user's name, and nothing is executed.
What it gives is copied into a tree that has no node for an attribute, an index or a statement.
"""

import ast
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from fedweave.errors import FedweaveValueError
from fedweave.frames.labels import label_of
from fedweave.names import quoted

MOST_CHARACTERS, MOST_DEPTH = 10_000, 100

_TOKEN = re.compile(
    r"""(?P<text>(?:'[^']*')+|(?:"[^"]*")+)
    | `(?P<backticked>(?:[^`]|``)+)`
    | (?P<date>(?:19|20)\d\d[-/]\d\d?[-/]\d\d?|\d\d?[-/]\d\d?[-/](?:19|20)\d\d)(?![\w.])
    | (?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
    | (?P<sign>(?:and|or|not|in)(?![\w.]) | \*\* | && | \|\| | %in% | [<>=!]=
        | [-+*/^<>()\[\],&|!~=])
    | (?P<name>[^\W\d][\w.]*)
    | (?P<other>\S)""",
    re.VERBOSE,
)
# As in R and pandas, `&` binds less tightly than a comparison, and `^` is a power.
_AS_PYTHON = {"&": "and", "&&": "and", "|": "or", "||": "or", "!": "not", "~": "not"}
_AS_PYTHON |= {"^": "**", "%in%": "in"}
_TRUTHS = {"True": "True", "TRUE": "True", "False": "False", "FALSE": "False"}
_SIGNS: dict[type, str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.Pow: "**",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.And: "and",
    ast.Or: "or",
    ast.Not: "not",
    ast.USub: "negative",
    ast.UAdd: "I",
}
_CATEGORIES = "C", "factor", "as.factor", "relevel"
_REFERENCES = "Treatment", "contr.treatment", "reference", "ref", "base"


@dataclass(frozen=True)
class ColumnName:
    name: str


@dataclass(frozen=True)
class Applied:
    """A sign or a function, with its operands. Only a category, `C`, has a `reference`."""

    function: str
    operands: tuple["Syntax", ...]
    reference: str | float | None = None


Syntax = ColumnName | Applied | str | int | float


@functools.lru_cache(maxsize=4096)
def parsed(source: str) -> Syntax:
    return _ExpressionParser(source).tree()


def backticked(name: str) -> str:
    """The expression that is just this column."""
    token = _TOKEN.fullmatch(name)
    is_plain = token and token.lastgroup == "name" and name not in _TRUTHS
    return name if is_plain else "`" + name.replace("`", "``") + "`"


def shown(expression: str) -> str:
    """A column's name without its backticks."""
    tree = parsed(expression)
    return tree.name if isinstance(tree, ColumnName) else expression


def nodes(tree: Syntax) -> Iterator[Syntax]:
    yield tree
    for operand in tree.operands if isinstance(tree, Applied) else ():
        yield from nodes(operand)


def renamed(tree: Syntax, name_of: Callable[[str], str]) -> Syntax:
    if isinstance(tree, Applied):
        return replace(tree, operands=tuple(renamed(each, name_of) for each in tree.operands))
    return ColumnName(name_of(tree.name)) if isinstance(tree, ColumnName) else tree


def names_in(source: str) -> list[str]:
    return [node.name for node in nodes(parsed(source)) if isinstance(node, ColumnName)]


def labels_in(source: str) -> Iterator[tuple[str, str]]:
    """Each column that is compared with a constant, and the label that it stands for."""
    for node in nodes(parsed(source)):
        if isinstance(node, Applied) and node.function in ("==", "!=", "in"):
            labels = [label_of(x) for x in node.operands if isinstance(x, str | int | float)]
            for name in (each.name for each in node.operands if isinstance(each, ColumnName)):
                yield from ((name, label) for label in labels)


class _ExpressionParser:
    def __init__(self, source: str) -> None:
        self._source, self._names = source, list[str]()

    def tree(self) -> Syntax:
        if len(self._source) > MOST_CHARACTERS:
            raise self._refusal(f"it has more than {MOST_CHARACTERS:,} characters")
        python = " ".join(map(self._spelled, _TOKEN.finditer(self._source)))
        try:
            return self._copied(ast.parse(python, mode="eval").body, 0)
        except SyntaxError:
            hint = " To compare, write `==`." * (" = " in python)
            raise self._refusal("it is not a whole expression", hint) from None
        except (RecursionError, MemoryError):
            raise self._refusal(f"it is nested more than {MOST_DEPTH} deep") from None

    def _spelled(self, token: re.Match[str]) -> str:
        text = token[token.lastgroup or 0]
        match token.lastgroup:
            case "text":
                return ascii(text[1:-1].replace(2 * text[0], text[0]))
            case "date":  # which would otherwise be arithmetic
                raise self._refusal(f"{text} looks like a date, which is written as '2024-01-31'")
            case "number":
                is_whole = text.isdigit() and len(text) < 20 and int(text) < 2**63
                return str(int(text)) if is_whole else repr(float(text)).replace("inf", "1e999")
            case "sign":
                return _AS_PYTHON.get(text, text)
            case "name" if text in _TRUTHS:
                return _TRUTHS[text]
            case "name" | "backticked":
                self._names.append(text.replace("``", "`"))
                return f"_{len(self._names) - 1}"
        raise self._refusal(f"{quoted(text)} has no meaning there")

    def _copied(self, node: ast.expr, depth: int) -> Syntax:
        def applied(function: str, *operands: ast.expr) -> Applied:
            return Applied(function, tuple(self._copied(each, depth + 1) for each in operands))

        def compared(left: ast.expr, sign: ast.cmpop, right: ast.expr) -> Applied:
            if type(sign) in _SIGNS:
                return applied(_SIGNS[type(sign)], left, right)
            among = applied("in", left, *self._listed(right))
            return among if isinstance(sign, ast.In) else Applied("not", (among,))

        if depth > MOST_DEPTH:
            raise RecursionError
        match node:
            case ast.Constant(str() | int() | float() as value):
                return value
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                return -number
            case ast.Name(placeholder):
                return ColumnName(self._name(placeholder))
            case ast.UnaryOp(sign, operand):
                return applied(_SIGNS[type(sign)], operand)
            case ast.BinOp(left, sign, right):
                return applied(_SIGNS[type(sign)], left, right)
            case ast.BoolOp(sign, operands):
                return applied(_SIGNS[type(sign)], *operands)
            case ast.Compare(left, [sign], [right]):
                return compared(left, sign, right)
            case ast.Compare(left, [_, _] as signs, [ast.Name() | ast.Call() as middle, right]):
                # The middle is copied twice, so it may hold no chain itself.
                if not any(isinstance(inner, ast.Compare) for inner in ast.walk(middle)):
                    return Applied("and", (*map(compared, [left, middle], signs, [middle, right]),))
            case ast.Call(ast.Name(placeholder), operands, keywords):
                function = self._name(placeholder).removeprefix("np.")
                if function in _CATEGORIES and operands:
                    inner = applied("C", operands[0]).operands
                    return Applied("C", inner, self._reference(operands[1:], keywords))
                if not keywords:
                    return applied(function, *operands)
        raise self._refusal(
            "it may hold only columns, numbers, text, operators and simple functions"
        )

    def _listed(self, node: ast.expr) -> list[ast.expr]:
        match node:
            case ast.List([_, *_] as items) | ast.Tuple([_, *_] as items):
                return items
            case ast.Call(ast.Name(function), [_, *_] as items, []) if self._name(function) == "c":
                return items
        raise self._refusal("`in` needs a list, such as [1, 2]")

    def _reference(self, given: list[ast.expr], named: list[ast.keyword]) -> str | float | None:
        known = all(each.arg and self._name(each.arg) in _REFERENCES for each in named)
        match known and [*given, *(each.value for each in named)]:
            case []:
                return None
            case [ast.Call(ast.Name(name), given, named)] if self._name(name) in _REFERENCES:
                return self._reference(given, named)
            case [only] if isinstance(value := self._copied(only, 0), str | int | float):
                return value
        raise self._refusal("a category takes only its reference, as in C(sex, reference='male')")

    def _name(self, placeholder: str) -> str:
        return self._names[int(placeholder[1:])]

    def _refusal(self, why: str, hint: str = "") -> FedweaveValueError:
        return FedweaveValueError(
            f"Cannot read {quoted(self._source)}: {why}.{hint} Put text in quotes, and a column's "
            "name in `backticks` if it has spaces or signs."
        )
