import collections
import copy
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedweave as fw
from tests.language.checks import refused

Pair = collections.namedtuple("Pair", "b a")


@pytest.mark.parametrize(
    ("spec", "text"),
    [
        (int, "int32"),
        (float, "float32"),
        (bool, "bool"),
        (str, "str"),
        (np.str_, "str"),
        (np.int64, "int64"),
        (np.dtype("float64"), "float64"),
        (jnp.bfloat16, "bfloat16"),
        (jax.ShapeDtypeStruct((2, 3), jnp.float32), "float32[2,3]"),
        ((np.float32, [None, 3]), "float32[?,3]"),
        ((np.float32, ()), "<float32,<>>"),
        (("int32", "bool"), "<int32,bool>"),
        ([("int32", "bool")], "<<int32,bool>>"),
        ([("y", int), "bool", ("x", (float, [2]))], "<y=int32,bool,x=float32[2]>"),
        ({"b": int, "a": ["str*"]}, "<a=<str*>,b=int32>"),
        (collections.OrderedDict(b=int, a=float), "<b=int32,a=float32>"),
        (Pair(int, float), "<b=int32,a=float32>"),
        (fw.at_clients({"x": float}), "{<x=float32>}@CLIENTS"),
        (fw.at_clients(int, all_equal=True), "int32@CLIENTS"),
        (fw.at_server("int32*"), "int32*@SERVER"),
        (fw.FederatedType(int, fw.SERVER, all_equal=False), "{int32}@SERVER"),
        (fw.FunctionType(None, int), "( -> int32)"),
        (fw.StructType({"b": int, "a": int}), "<a=int32,b=int32>"),
        (fw.StructType([("int32", int), (None, int), int]), "<int32=int32,int32,int32>"),
    ],
)
def test_to_type(spec, text):
    assert str(fw.to_type(spec)) == text
    assert fw.to_type(text).is_equivalent_to(spec)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ((1, 1.0, True, "a", 1j), "<int32,float32,bool,str,complex64>"),
        ([np.float64(1), np.zeros((0, 2), "uint8")], "<float64,uint8[0,2]>"),
        ({"w": jnp.ones(2), "n": None}, "<n=<>,w=float32[2]>"),
        ((np.array(["a", "bc"]), np.array(["a"], object)), "<str[2],str[1]>"),
        (np.array(["a"], np.dtypes.StringDType()), "str[1]"),
        ({2: 1.0, 1: 1}, '<"1"=int32,"2"=float32>'),
        (fw.SERVER, "placement"),
    ],
)
def test_infer_type(value, text):
    assert str(fw.infer_type(value)) == text


@pytest.mark.parametrize(
    ("make", "phrase"),
    [
        (lambda: fw.to_type({"w": np.zeros(2)}), "type.w: expected notation"),
        (lambda: fw.to_type(3), "use fw.infer_type"),
        (lambda: fw.infer_type({"a": [1, {2}]}), "value.a[1]: cannot infer a type for set"),
        (lambda: fw.infer_type({1: 1, "a": 2}), "keys"),
        (lambda: fw.infer_type(jax.random.key(0)), "jax.random.key_data"),
        (lambda: fw.infer_type({"day": np.datetime64("2020-01-01")}), "value.day"),
        (lambda: fw.TensorType("float"), "not one of the dtypes"),
        (lambda: fw.TensorType(None), "not one of the dtypes"),
        (lambda: fw.TensorType(int, 3), "A shape must be a list"),
        (lambda: fw.TensorType(int, [-1]), "None for `?`"),
        (lambda: fw.StructType("int32"), "list of elements"),
        (lambda: fw.FederatedType(int, "CLIENTS"), "fw.SERVER or fw.CLIENTS"),
        (lambda: fw.at_server("{int32}@CLIENTS"), "cannot hold placed values"),
        (lambda: fw.SequenceType("( -> int32)"), "or functions"),
        (lambda: fw.AbstractType(3), "label"),
        (lambda: fw.StructWithPythonType([("a", int)], tuple), "would drop the names"),
        (lambda: fw.StructWithPythonType([("a", int), int], list), "would drop the names"),
        (lambda: fw.StructWithPythonType([int], dict), "a name for every element"),
        (lambda: fw.StructWithPythonType([int], Pair), "its fields are ['b', 'a']"),
        (lambda: fw.StructWithPythonType([int], {}), "a class such as dict"),
    ],
)
def test_mistakes_are_named(make, phrase):
    with refused(TypeError, phrase, line="lambda"):
        make()


def test_a_container_that_holds_itself_is_refused():
    loop = []
    loop.append(loop)
    for use in (fw.infer_type, fw.to_type, fw.jax_computation(lambda x: x)):
        with refused(TypeError, "100 levels"):
            use(loop)


def test_types_are_immutable_values():
    type_ = fw.to_type({"a": "{float32[?]*}@CLIENTS", "f": "(T -> placement)"})
    assert {type_: 1}[copy.deepcopy(type_)] == 1
    for part, field in [(type_, "elements"), (type_["a"], "member"), (type_[-1], "result")]:
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(part, field, None)


def test_containers_affect_equality_and_repr_but_not_equivalence():
    bare, listed, tupled = map(fw.to_type, ["<int32>", [int], (int,)])
    assert len({bare, listed, tupled}) == 3
    assert listed == fw.StructWithPythonType([int], list)
    assert bare.is_equivalent_to(listed) and listed.is_equivalent_to(tupled)
    assert str(bare) == str(listed)
    assert "list" in repr(fw.at_clients(listed)) and "list" not in repr(bare)


def test_fields_of_a_struct_type():
    type_ = fw.to_type("<a=int32,bool>")
    assert [*map(str, type_)] == ["int32", "bool"] == [str(type_["a"]), str(type_[-1])]
    with refused(KeyError, "'b'"):
        type_["b"]
    with refused(IndexError, "no field 2"):
        type_[2]
    with refused(TypeError, "name or position"):
        type_[1.5]


def test_transform_type_works_bottom_up_and_keeps_containers():
    seen = []

    def widen(type_):
        seen.append(str(type_))
        return "float64" if type_ == fw.TensorType(float) else type_

    before = fw.FunctionType(fw.at_clients(Pair("float32*", int)), [float])
    after = fw.FunctionType(fw.at_clients(Pair("float64*", int)), ["float64"])
    assert fw.transform_type(before, widen) == after
    assert seen[:4] == ["float32", "float64*", "int32", "<b=float64*,a=int32>"]
