"""A computation has one parameter, or none. This maps a Python function's parameters onto it."""

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fedweave.errors import FedweaveTypeError
from fedweave.language.coercion import name_of
from fedweave.types import Struct, StructType, StructWithPythonType, Type
from fedweave.types.containers import Name
from fedweave.types.inference import infer_at

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@dataclass(frozen=True)
class Packing:
    """`names` are those that positional arguments take in a call.

    If `by_position` is None, the function receives the parameter whole. Otherwise it receives that
    many of the struct's fields by position, and the rest by name. A call may leave out the fields
    that have `defaults`.
    """

    parameter: Type | None
    names: Sequence[Name] = ()
    by_position: int | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)

    def pack(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The one argument that a call's arguments make."""
        kwargs = {**kwargs, **self._left_out(len(args), kwargs)}
        count, type_ = len(args) + len(kwargs), self.parameter
        if type_ is None and not count:
            return None
        whole = self.by_position is None
        if type_ is not None and count == 1:
            if args and (whole or len(type_.children) != 1):
                return args[0]
            if whole and list(kwargs) == list(self.names):
                return next(iter(kwargs.values()))
        if not isinstance(type_, StructType):
            found = [*(["_"] * len(args)), *kwargs]
            raise FedweaveTypeError(
                f"{name} takes {f'one argument, of type {type_}' if type_ else 'no argument'}, "
                f"but was given ({', '.join(found)})."
            )
        names = itertools.chain(type_.names if whole else self.names, itertools.repeat(None))
        return Struct(zip(names, args, strict=False), **kwargs)

    def _left_out(self, count: int, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """The defaults that complete a call, if they do."""
        if not self.defaults:
            return {}
        own = self.names if self.by_position is None else self.parameter.names  # type: ignore[union-attr]
        missing = [name for name in own if name not in self.names[:count] and name not in given]
        complete = all(name in self.defaults for name in missing)
        return {name: self.defaults[name] for name in missing if name and complete}

    def invoke(self, fn: Callable[..., Any], fields: Callable[[Any], Any], *argument: Any) -> Any:
        """Calls `fn` on an argument, which `fields` takes apart."""
        if self.by_position is None:
            return fn(*argument)
        assert isinstance(self.parameter, StructType)
        children, count = list(fields(*argument)), self.by_position
        named = zip(self.parameter.names[count:], children[count:], strict=True)
        return fn(*children[:count], **dict(named))  # type: ignore[arg-type]


def signature_of(fn: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(fn)
    except (TypeError, ValueError):
        raise FedweaveTypeError(f"Expected a Python function, found {fn!r}.") from None


def _binds(signature: inspect.Signature, count: int, names: Sequence[Any] = ()) -> bool:
    try:
        signature.bind(*[None] * count, **dict.fromkeys(names))
    except TypeError:
        return False
    return True


def _positional(signature: inspect.Signature) -> list[str]:
    return [p.name for p in signature.parameters.values() if p.kind in _POSITIONAL]


def packing_for(fn: Callable[..., Any], types: Sequence[Type]) -> Packing:
    """How `fn` takes the types that were declared for it."""
    signature = signature_of(fn)
    parameters = signature.parameters.values()
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    return replace(_packing(fn, signature, types), defaults=defaults)


def packing_for_call(fn: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Packing, Any, Any]:
    """How `fn` takes the types of these arguments, and the arguments as it takes them."""
    signature, name = signature_of(fn), name_of(fn)
    if _binds(signature, len(args), list(kwargs)):
        bound = signature.bind(*args, **kwargs)
        args, kwargs = bound.args, bound.kwargs
    elif kwargs:
        raise FedweaveTypeError(f"{name}{signature} cannot take {[*kwargs]} by name.")
    types = [infer_at(arg, f"{name}'s argument {i}") for i, arg in enumerate(args)]
    named = {key: infer_at(arg, f"{name}'s argument {key}") for key, arg in kwargs.items()}
    one_of_varargs = len(types) == 1 and not _positional(signature) and _binds(signature, 1)
    packing = _spread(fn, types, named) if named or one_of_varargs else packing_for(fn, types)
    return packing, args, kwargs


def _packing(
    fn: Callable[..., Any], signature: inspect.Signature, types: Sequence[Type]
) -> Packing:
    own = _positional(signature)
    if len(types) != 1 and _binds(signature, len(types)):
        return _spread(fn, types, {}) if types else Packing(None)
    keywords = [p.name for p in signature.parameters.values() if p.kind is p.KEYWORD_ONLY]
    named = dict(zip(keywords, types[len(own) :], strict=False))
    if named and len(types) == len(own) + len(named) > 1 and _binds(signature, len(own), [*named]):
        return _spread(fn, types[: len(own)], named)
    type_ = types[0] if len(types) == 1 else StructWithPythonType(types, tuple)
    whole = bool(types) and _binds(signature, 1)
    if isinstance(type_, StructType) and types:
        if None not in type_.names and _binds(signature, 0, type_.names):
            if not whole or (len(type_) > 1 and set(type_.names) <= set(signature.parameters)):
                return Packing(type_, [name for name in own if name in type_.names], 0)
        elif _binds(signature, len(type_)) and not (whole and own):
            if not any(type_.names) or list(type_.names) == own:
                return _spread(fn, type_.children, {})
            if not own:
                return Packing(type_, type_.names, len(type_))
    if whole:
        return Packing(type_, own[:1])
    raise FedweaveTypeError(
        f"{name_of(fn)}{signature} cannot take {type_ if types else 'no argument'}. Give a type "
        "for each parameter, or one struct whose fields are all unnamed or named after them."
    )


def _spread(fn: Callable[..., Any], args: Sequence[Type], kwargs: Mapping[str, Type]) -> Packing:
    """A field for each of these arguments, named after the parameter that it goes to."""
    own = _positional(signature_of(fn))
    names: Sequence[Name] = own[: len(args)] if len(args) <= len(own) else [None] * len(args)
    type_ = StructType([*zip(names, args, strict=True), *kwargs.items()])
    return Packing(type_, tuple(names), len(args))
