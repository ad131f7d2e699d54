"""`Executor`: types are checked when a handle is made, and values follow on other threads.

A handle's value is what a plain call would return, so a result at the clients passes to the next
call as the columns that it is.
"""

import functools
from typing import Any, Self

import jax
import numpy as np

from fedweave.backends.arguments import Arguments, ClientValues, to_result
from fedweave.backends.base import Backend
from fedweave.backends.columns import CohortColumn
from fedweave.backends.context import current, using
from fedweave.errors import FedweaveError, FedweaveTypeError, user_line
from fedweave.executor.handles import Handle, Scheduler
from fedweave.ir.expressions import Call, Lambda, Variable
from fedweave.language.coercion import fit
from fedweave.language.computation import Computation, Polymorphic
from fedweave.language.decorators import federated_computation
from fedweave.types import (
    CLIENTS,
    FederatedType,
    FunctionType,
    StructType,
    Type,
    containers,
    field_path,
    struct_of,
    to_type,
    values,
)
from fedweave.types.inference import infer_at
from fedweave.types.runtime import Stream


class Executor:
    """Runs calls in the background, so that independent ones overlap.

    Each method checks types and returns a handle at once, and a call starts when its inputs are
    ready. A handle has an `id` and a `type_signature`. `materialize` or `await` gives its value,
    or raises its failure. A call that has not begun is skipped if its handle is dropped.

    Args:
        backend: Where the calls run. By default, the current backend.
        server_only: Whether to refuse any call whose result is placed at the clients.

    Examples:
        >>> total = fw.federated_computation(fw.federated_sum, "{int32}@CLIENTS")
        >>> with fw.Executor() as executor:
        ...     handles = [executor.invoke(total, [1, 2]), executor.invoke(total, [30, 40])]
        ...     print(*executor.materialize(handles))
        3 70
    """

    def __init__(self, backend: Backend | None = None, *, server_only: bool = False) -> None:
        with using(backend) as self._backend:
            self._scheduler, self._server_only = Scheduler(), server_only

    def create_value(self, value: Any, type: Any = None) -> Handle:
        """Makes a handle for data or a computation.

        Args:
            value: The data or the computation. Arrays are copied now, while cohorts and lazy
                sequences are read when a call runs.
            type: Its type. By default it is inferred, which a list of clients' values does not
                allow.

        Returns:
            A handle whose value is ready.
        """
        if _holds_handles(value):
            raise FedweaveTypeError("create_value takes no handles. Join those with create_struct.")
        return self._ready(value, None if type is None else to_type(type), "value")

    def create_struct(self, elements: Any) -> Handle:
        """Joins handles into one.

        Args:
            elements: A list, a dict or another container of handles.

        Returns:
            A handle for the struct of their values.
        """
        if containers.unpack(elements) is None:
            raise FedweaveTypeError(
                f"elements must be a container of handles, got {values.describe(elements)}."
            )
        return self._handle(elements, None, "elements")

    def create_selection(self, source: Handle, key: int | str) -> Handle:
        """Selects one field of a struct.

        Args:
            source: The handle of a struct, placed or not.
            key: The field's name or position.

        Returns:
            A handle for the field.
        """
        type_ = _require_handle(source, "source").type_signature
        if not isinstance(key, int | str):
            raise FedweaveTypeError(f"A field is chosen by name or position, not by {key!r}.")
        if isinstance(type_, StructType):
            index = type_.index(key)
            return self._scheduler.later(
                type_[index], lambda whole: values.fields(whole, type_, "source")[index], [source]
            )
        selector = _selector(type_, key)
        return self._scheduler.later(
            selector.type_signature.result, self._on_backend(selector), [source]
        )

    def create_call(self, function: Handle, argument: Handle | None = None) -> Handle:
        """Schedules a call. It takes its seed and step now, from the current `fw.using` block.

        Args:
            function: The handle of a computation.
            argument: The handle of its whole parameter, or None if it takes none.

        Returns:
            A handle for the result.

        Raises:
            FedweaveError: The argument does not fit, or `server_only` forbids the result.
        """
        type_ = _require_handle(function, "function").type_signature
        if not isinstance(type_, FunctionType):
            raise FedweaveTypeError(f"{function} is not a function, and cannot be called.")
        if (argument is None) != (type_.parameter is None):
            raise FedweaveTypeError(
                f"{function} takes {type_.parameter or 'no argument'}, found {argument or 'none'}."
            )
        if self._server_only and any(map(_is_at_clients, type_.result.leaves)):
            raise FedweaveTypeError(
                f"This executor is server_only, and the result {type_.result} is placed at the "
                "clients. Aggregate it inside the computation."
            )
        call, inputs = _call, [function]
        if type_.parameter is not None:
            inputs.append(_require_handle(argument, "argument"))
            if not type_.parameter.is_equivalent_to(given := inputs[1].type_signature):
                call = _converting_call(type_, given)
        context = current()
        work = self._on_backend(
            call, seed=context.seed, step=context.next_step(), num_clients=context.num_clients
        )
        return self._scheduler.later(type_.result, work, inputs)

    def invoke(self, computation: Any, *args: Any, **kwargs: Any) -> Any:
        """Schedules a call of a computation, on arguments as a direct call takes them.

        Args:
            computation: What to call.
            *args: Its positional arguments: data, handles, or containers of both.
            **kwargs: Its named arguments, likewise.

        Returns:
            A handle or, if the result is a struct, its container with a handle for each field.
        """
        if isinstance(computation, Polymorphic):
            computation, args, kwargs = computation._for_call(args, kwargs)
        if not isinstance(computation, Computation):
            raise FedweaveTypeError(
                f"Expected a computation, found {values.describe(computation)}."
            )
        parameter = computation.type_signature.parameter
        packed = computation._packing.pack(computation.__name__, args, kwargs)
        argument = parameter and self._handle(packed, parameter, "argument")
        return self._spread(self.create_call(self.create_value(computation), argument))

    def materialize(self, handle: Any) -> Any:
        """Waits for a value, or raises the error that kept it from being computed.

        Args:
            handle: A handle, or a container of them.

        Returns:
            What a direct call would have returned, in the same container.
        """
        if (parts := containers.unpack(handle)) is None:
            return _require_handle(handle, "handle")._future.result()
        container, names, children = parts
        return containers.pack(container, names, [*map(self.materialize, children)])

    def close(self) -> None:
        """Waits for the handles that are still held, and ends the threads. The values remain."""
        self._scheduler.close(abandon=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._scheduler.close(abandon=kind is not None)

    def _ready(self, value: Any, type_: Type | None, path: str) -> Handle:
        type_ = type_ or infer_at(value, path)
        parts = values.flatten(value, type_, path, _accepted)
        return self._scheduler.ready(type_, values.unflatten(type_, parts))

    def _handle(self, value: Any, type_: Type | None, path: str) -> Handle:
        """One handle for `value`. `type_` is for its data, as its handles have their own."""
        if isinstance(value, Handle):
            return value
        if not _holds_handles(value):
            return self._ready(value, type_, path)
        container, names, children = containers.unpack(value)  # type: ignore[misc]
        types: Any = [None] * len(children)
        if isinstance(type_, StructType):
            container, names, types = type_.container, type_.names, type_.children
            children = values.fields(value, type_, path)
        inputs = [
            self._handle(child, types[index], field_path(path, names[index], index))
            for index, child in enumerate(children)
        ]
        struct = struct_of(container, names, [each.type_signature for each in inputs])
        return self._scheduler.later(
            struct, lambda *x: containers.pack(container, names, x), inputs
        )

    def _spread(self, handle: Handle) -> Any:
        if not isinstance(type_ := handle.type_signature, StructType):
            return handle
        fields = [self._spread(self.create_selection(handle, i)) for i in range(len(type_))]
        return containers.pack(type_.container, type_.names, fields)

    def _on_backend(self, function: Any, **options: Any) -> Any:
        line = user_line()

        def work(*arguments: Any) -> Any:
            try:
                with using(self._backend, **options):
                    return function(*arguments)
            except FedweaveError as error:
                error.location = error.location or line
                raise

        return work


def _call(function: Computation, *argument: Any) -> Any:
    return Computation(function._expression)(*argument)  # which takes its parameter whole


@functools.lru_cache(maxsize=256)
def _converting_call(function: FunctionType, argument: Type) -> Any:
    """`_call` for an argument of another type. It raises where a traced call would."""
    return federated_computation(lambda f, x: f(x), function, argument)


@functools.lru_cache(maxsize=256)
def _selector(source: Type, key: int | str) -> Computation:
    return federated_computation(lambda whole: whole[key], source)


def _accepted(value: Any, type_: Type, path: str) -> Any:
    """One leaf of a value, checked, and safe from later changes unless it is read lazily."""
    if isinstance(type_, FunctionType):
        function = fit(value, type_, path)
        if not type_.is_equivalent_to(function.type):
            parameter = type_.parameter and Variable(type_.parameter)
            function = Lambda(parameter, Call(function, parameter), type_.result)
        return Computation(function)
    given = Arguments(value, type_, path)
    lazy = any(isinstance(leaf, Stream | CohortColumn) for leaf in given.leaves)
    if lazy or isinstance(value, ClientValues):
        return value
    return to_result(type_, jax.tree.map(_snapshot, given.leaves), lambda: given.num_clients)


def _snapshot(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, np.ndarray) and leaf.flags.writeable else leaf


def _holds_handles(value: Any) -> bool:
    return any(isinstance(part, Handle) for part in containers.contents(value))


def _is_at_clients(leaf: Type) -> bool:
    return isinstance(leaf, FederatedType) and leaf.placement is CLIENTS


def _require_handle(value: Any, role: str) -> Handle:
    if not isinstance(value, Handle):
        found = values.describe(value)
        raise FedweaveTypeError(f"{role}: expected a handle, found {found}. Use create_value.")
    return value
