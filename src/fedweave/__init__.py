"""Fedweave: federated computation as typed programs.

Names load on first use, since importing JAX alone takes a second.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedweave import (
        aggregators,
        analytics,
        backends,
        compiler,
        data,
        deploy,
        experiment,
        learning,
        privacy,
        stats,
        study,
    )
    from fedweave.backends.context import using
    from fedweave.compiler.explanation import explain
    from fedweave.compiler.storage.files import load, save
    from fedweave.errors import FedweaveError
    from fedweave.executor import Executor
    from fedweave.language.computation import Computation
    from fedweave.language.decorators import (
        federated_computation,
        jax_computation,
        python_computation,
        tf_computation,
    )
    from fedweave.language.operators import (
        federated_aggregate,
        federated_broadcast,
        federated_client_index,
        federated_collect,
        federated_entropy,
        federated_eval,
        federated_map,
        federated_map_all_equal,
        federated_max,
        federated_mean,
        federated_min,
        federated_secure_modular_sum,
        federated_secure_sum,
        federated_secure_sum_bitwidth,
        federated_select,
        federated_sum,
        federated_value,
        federated_zip,
        sequence_map,
        sequence_reduce,
        sequence_stack,
        sequence_sum,
    )
    from fedweave.language.process import IterativeProcess
    from fedweave.language.value import Value, to_value
    from fedweave.types import (
        CLIENTS,
        SERVER,
        AbstractType,
        FederatedType,
        FunctionType,
        PlacementType,
        Ragged,
        SequenceType,
        Sparse,
        Struct,
        StructType,
        StructWithPythonType,
        TensorType,
        Type,
        at_clients,
        at_server,
        infer_type,
        to_type,
        transform_type,
    )

__all__ = [
    "CLIENTS",
    "SERVER",
    "AbstractType",
    "Computation",
    "Executor",
    "FederatedType",
    "FedweaveError",
    "FunctionType",
    "IterativeProcess",
    "PlacementType",
    "Ragged",
    "SequenceType",
    "Sparse",
    "Struct",
    "StructType",
    "StructWithPythonType",
    "TensorType",
    "Type",
    "Value",
    "aggregators",
    "analytics",
    "at_clients",
    "at_server",
    "backends",
    "compiler",
    "data",
    "deploy",
    "experiment",
    "explain",
    "federated_aggregate",
    "federated_broadcast",
    "federated_client_index",
    "federated_collect",
    "federated_computation",
    "federated_entropy",
    "federated_eval",
    "federated_map",
    "federated_map_all_equal",
    "federated_max",
    "federated_mean",
    "federated_min",
    "federated_secure_modular_sum",
    "federated_secure_sum",
    "federated_secure_sum_bitwidth",
    "federated_select",
    "federated_sum",
    "federated_value",
    "federated_zip",
    "infer_type",
    "jax_computation",
    "learning",
    "load",
    "privacy",
    "python_computation",
    "save",
    "sequence_map",
    "sequence_reduce",
    "sequence_stack",
    "sequence_sum",
    "stats",
    "study",
    "tf_computation",
    "to_type",
    "to_value",
    "transform_type",
    "using",
]

_MODULES = (
    "errors",
    "types",
    "backends.context",
    "language.computation",
    "language.decorators",
    "language.operators",
    "language.process",
    "language.value",
    "executor",
    "compiler.explanation",
    "compiler.storage.files",
)


def _load(name: str) -> Any:
    if name in __all__ and importlib.util.find_spec(f"fedweave.{name}"):
        return importlib.import_module(f"fedweave.{name}")
    for home in _MODULES if name in __all__ else ():
        if name in (names := vars(importlib.import_module(f"fedweave.{home}"))):
            return globals().setdefault(name, names[name])
    raise AttributeError(f"module 'fedweave' has no attribute {name!r}")


if not TYPE_CHECKING:  # or a type checker would accept any misspelled name
    __getattr__ = _load


def __dir__() -> list[str]:
    return __all__
