"""A formula's terms, and the columns that they expand to.

formulaic knows the algebra of terms and how to code categories at full rank. It would also run a
factor as Python, so it is shown only placeholders.
"""

import copy
import math
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from formulaic import Formula, model_matrix
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser, DefaultOperatorResolver
from formulaic.parser.algos.tokenize import tokenize
from formulaic.parser.types import Operator, Token

from fedweave.errors import FedweaveError, FedweaveTypeError, FedweaveValueError
from fedweave.frames.fields import MOST_TERMS
from fedweave.frames.syntax import MOST_CHARACTERS, backticked
from fedweave.names import quoted

Factors = tuple[tuple[int, int | None], ...]  # a variable's position, and a category's level
_Others = Callable[[str | None], Sequence[str]]  # what `.` stands for, given the outcome
_Meaning = Callable[[str], Hashable]  # equal for two spellings of one variable

_MOST_PRODUCTS = 20_000  # that one operator may form, before equal ones are merged
_MOST_CATEGORIES = 6  # in one term, whose coding takes twice as long for each
_FACTOR = re.compile(r"v(\d+)(?:\[(?:T\.)?(\d+)\])?")


@dataclass(frozen=True)
class FormulaTerms:
    """Each of `terms` has the positions of its variables. The intercept has none."""

    outcome: str | None
    variables: list[str]
    terms: list[tuple[int, ...]]

    def columns(self, levels: Mapping[int, int]) -> list[Factors]:
        """Given the number of levels of each category, of which the first is its reference."""
        for term in self.terms:
            if sum(k in levels for k in term) > _MOST_CATEGORIES:
                raise FedweaveValueError(f"A term may cross at most {_MOST_CATEGORIES} categories.")
        if sum(math.prod(levels.get(k, 1) for k in t) for t in self.terms) > 8 * MOST_TERMS:
            raise _too_many()
        row = pd.DataFrame(
            {
                f"v{k}": pd.Categorical([0], range(levels[k])) if k in levels else [0.0]
                for k in range(len(self.variables))
            },
            index=[0],
        )
        spelled = Formula([":".join(f"v{k}" for k in term) or "1" for term in self.terms])
        names = model_matrix(spelled, row, context={}).model_spec.column_names
        if len(names) > MOST_TERMS:
            raise _too_many()
        return [
            tuple((int(k), int(level) if level else None) for k, level in _FACTOR.findall(name))
            for name in names
        ]


def terms_of(formula: Any, others: _Others, meaning: _Meaning) -> FormulaTerms:
    if not isinstance(formula, str):
        raise FedweaveTypeError(f"formula must be a string, such as 'y ~ x', got {formula!r}.")
    if len(formula) > MOST_CHARACTERS:
        raise FedweaveValueError(f"A formula has at most {MOST_CHARACTERS:,} characters.")
    try:
        return _terms(formula, others, meaning)
    except FedweaveError:
        raise
    except (FormulaicError, RecursionError, ValueError, TypeError, StopIteration) as error:
        why = str(error).split("\n")[0] if isinstance(error, FormulaicError) else "It is malformed."
        raise FedweaveValueError(f"Cannot read the formula {quoted(formula)}. {why}") from None


def _terms(formula: str, others: _Others, meaning: _Meaning) -> FormulaTerms:
    tokens, outcome, sources = [*tokenize(formula)], None, dict[Hashable, tuple[int, str]]()
    if tokens[1:] and tokens[1].token.startswith("~") and tokens[0].kind in _VARIABLES:
        outcome = _source(tokens.pop(0))

    def placeholder(source: str) -> str:
        return f"v{sources.setdefault(meaning(source), (len(sources), source))[0]}"

    def spelled(token: Token) -> str:
        if token.token == "." and formula[token.source_start] != "`":
            return f"({' + '.join(map(placeholder, others(outcome))) or '1'})"
        if token.kind in _VARIABLES:
            return placeholder(_source(token))
        if not re.fullmatch(r"[0-9]{1,2}|[-+*/:^()~]+|in", token.token):
            hint = " A random intercept for each site is implied in `mixed`." * ("|" in token.token)
            raise FedweaveValueError(
                f"{quoted(token.token)} has no meaning in the formula {quoted(formula)}. "
                f"Put arithmetic and comparisons inside I(...).{hint}"
            )
        return "%in%" if token.token == "in" else token.token

    right = " ".join(map(spelled, tokens)).removeprefix("~")
    if "~" in right or not right.strip():
        raise FedweaveValueError(
            f"A formula has one outcome and then its terms, as in 'y ~ x', got {quoted(formula)}."
        )
    found = [[factor.expr for factor in term.factors] for term in _PARSER.get_terms(right).root]
    if any(len(term) > 1 and not name.startswith("v") for term in found for name in term):
        raise FedweaveValueError(f"Put the arithmetic of {quoted(formula)} inside I(...).")
    used = [*dict.fromkeys(name for term in found for name in term if name != "1")]
    terms = [tuple(used.index(name) for name in term if name != "1") for term in found]
    spellings = dict(sources.values())
    variables = [spellings[int(name[1:])] for name in used]
    if outcome and meaning(outcome) in map(meaning, variables):
        raise FedweaveValueError(f"The outcome {quoted(outcome)} is also among the terms.")
    return FormulaTerms(outcome, variables, sorted(terms, key=len))


def _source(token: Token) -> str:
    return backticked(token.token) if token.kind is Token.Kind.NAME else token.token


def _too_many() -> FedweaveValueError:
    return FedweaveValueError(f"The formula has more than {MOST_TERMS} coefficients.")


class _BoundedOperators(DefaultOperatorResolver):  # type: ignore[misc]
    """Thirty factors with `*` between them would otherwise be expanded to a billion terms."""

    @property
    def operators(self) -> list[Operator]:
        return [*map(_bounded, super().operators)]


def _bounded(operator: Operator) -> Operator:
    def to_terms(*sides: Any) -> Any:
        sizes = [*map(len, sides)]
        if operator.symbol in ("**", "^"):
            sizes = sizes[:1] * int(str(next(iter(sides[1]))))
        if operator.symbol not in "+-" and math.prod(sizes) > _MOST_PRODUCTS:
            raise _too_many()
        if len(terms := operator.to_terms(*sides)) > MOST_TERMS:
            raise _too_many()
        return terms

    bounded = copy.copy(operator)
    bounded._to_terms = to_terms
    return operator if operator.structural else bounded


_VARIABLES = Token.Kind.NAME, Token.Kind.PYTHON
_PARSER = DefaultFormulaParser(_BoundedOperators())
