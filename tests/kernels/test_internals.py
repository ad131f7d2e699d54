"""JAX still has each private field that `internals.py` reads, and no other file reads any."""

import ast
import dataclasses
import importlib
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import fedweave as fw

SOURCE = Path(fw.__file__).parent
INTERNALS = SOURCE / "kernels/jax/internals.py"


def equation(function):
    [eqn] = jax.make_jaxpr(function)(1.0).eqns
    return eqn


def defined_primitive():
    from jax.experimental import hijax

    # JAX has given the base class more than one name.
    base = next(x for x in vars(hijax).values() if isinstance(x, type) and hasattr(x, "vjp_fwd"))

    class Negation(base):
        def __init__(self, aval):
            self.in_avals, self.out_aval, self.params = (aval,), aval, {}
            super().__init__()

        def expand(self, x):
            return -x

    return equation(lambda x: Negation(jax.typeof(x))(x))


def custom_derivative():
    function = jax.custom_jvp(jnp.sin)
    function.defjvps(lambda tangent, result, x: tangent)
    return equation(function)


OWNERS = {
    "equation": lambda: equation(jnp.sin),
    "frame": lambda: equation(jnp.sin).source_info.traceback.frames[0],
    "operand": lambda: equation(jnp.sin).invars[0],
    "custom_jvp_call": lambda: custom_derivative().params,
    "call_hi_primitive": lambda: defined_primitive().params,
    "size": lambda: jax.export.symbolic_shape("n")[0],
    "Exported": lambda: {field.name: field for field in dataclasses.fields(jax.export.Exported)},
    "mlir": lambda: importlib.import_module("jax.interpreters.mlir"),
}
FIELDS = [
    "equation.source_info.name_stack",
    "equation.source_info.traceback.frames",
    "equation.ctx.manager",
    "equation.primitive.get_bind_params",
    "frame.file_name",
    "frame.line_num",
    "operand.aval.to_tangent_aval",
    "custom_jvp_call.jvp_jaxpr_fun.debug_info.func_filename",
    "call_hi_primitive._prim.in_tree",
    "call_hi_primitive._prim.expand",
    "size.scope",
    "Exported._get_vjp",
    "mlir.dtype_to_ir_type",
    "mlir.make_ir_context",
]
# Those of the fields' names that mean nothing else in our source.
TELLING = {"source_info", "get_bind_params", "to_tangent_aval", "debug_info", "in_tree", "ctx"}
PRIVATE_PATH = re.compile(r"jaxlib\b|jax\.interpreters\b|(jax|jnp|lax)(\.\w+)*\._[a-z]")
PYTHONS_OWN = {"_getframe", "_make"}


@pytest.mark.parametrize("field", FIELDS)
def test_jax_still_has_a_private_field(field):
    owner, *names = field.split(".")
    found = OWNERS[owner]()
    for name in names:
        has = name in found if isinstance(found, dict) else hasattr(found, name)
        assert has, f"JAX {jax.__version__} has no `{name}` in {field}. Fix {INTERNALS.name}."
        found = found[name] if isinstance(found, dict) else getattr(found, name)


def test_the_comparisons_of_symbolic_sizes_can_still_be_wrapped():
    from fedweave.kernels.jax import comparisons

    with comparisons.watched() as found:
        assert OWNERS["size"]() != 1
    assert found.guess, f"JAX {jax.__version__} ignores a new `__ne__` on its class of sizes."


def names_in(tree):
    """The dotted paths that it imports or reads, its keywords and its strings."""
    for node in ast.walk(tree):
        match node:
            case ast.ImportFrom(module, names):
                yield from (f"{module}.{alias.name}" for alias in names)
            case ast.Attribute():
                yield ast.unparse(node)
            case ast.alias(name) | ast.keyword(str(name)) | ast.Constant(str(name)):
                yield name


def reaches_in(path):
    """Only `kernels/jax` handles JAX's inner objects, so there any underscore is suspect."""
    for name in names_in(ast.parse(path.read_text("utf-8"))):
        owner, _, last = name.rpartition(".")
        private = re.fullmatch(r"_[a-z]\w*", last) and last not in PYTHONS_OWN
        suspect = private and owner not in ("self", "super()") and INTERNALS.parent in path.parents
        if suspect or PRIVATE_PATH.match(name) or (owner and last in TELLING):
            yield last


def test_one_file_alone_reaches_into_jax():
    found = {path: names for path in SOURCE.rglob("*.py") if (names := {*reaches_in(path)})}
    assert found.pop(INTERNALS) >= {*TELLING, "_prim", "_get_vjp", "make_ir_context"}
    assert not found
