import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedweave as fw
from fedweave.types.classes import DTYPES
from fedweave.types.notation import MAX_DEPTH, MAX_LENGTH
from tests.language.checks import refused

names = st.text(max_size=4) | st.sampled_from(["int32", "placement", "SERVER", "a b", "é", "->"])
sizes = st.none() | st.integers(0, 2**63 - 1)
tensors = st.builds(fw.TensorType, st.sampled_from([*DTYPES]), st.lists(sizes, max_size=3))


def structs(children):
    elements = st.tuples(st.none() | names, children)
    unique = st.lists(elements, max_size=3, unique_by=lambda e: object() if e[0] is None else e[0])
    return unique.map(fw.StructType)


plain = st.recursive(
    tensors | st.builds(fw.AbstractType, names) | st.just(fw.PlacementType()),
    lambda inner: structs(inner) | inner.map(fw.SequenceType),
    max_leaves=4,
)
placed = st.builds(fw.FederatedType, plain, st.sampled_from([fw.SERVER, fw.CLIENTS]), st.booleans())
types = st.recursive(
    plain | placed,
    lambda inner: structs(inner) | st.builds(fw.FunctionType, st.none() | inner, inner),
    max_leaves=4,
)


@settings(max_examples=150)
@given(types)
def test_both_notations_read_back(type_):
    assert fw.to_type(str(type_)) == type_
    assert fw.to_type(type_.formatted()) == type_
    assert hash(fw.to_type(str(type_))) == hash(type_)
    assert fw.to_type(str(type_)).is_equivalent_to(type_)


tokens = [*'<>(){}[],=*@?"\\ 7²', "->", "int32", "str", "SERVER", "CLIENTS", "a", "T", '"x"', "1e5"]


@settings(max_examples=400)
@given(st.lists(st.sampled_from(tokens), max_size=10).map("".join) | st.text(max_size=10))
def test_any_text_is_read_or_refused(text):
    with contextlib.suppress(fw.FedweaveError):
        type_ = fw.to_type(text)
        assert fw.to_type(str(type_)) == type_


@settings(max_examples=100)
@given(types, st.integers(0, 200), st.integers(0, 2), st.sampled_from(["", *tokens]))
def test_damaged_notation_is_read_or_refused(type_, at, cut, token):
    text = str(type_)
    at %= len(text)
    with contextlib.suppress(fw.FedweaveError):
        read = fw.to_type(text[:at] + token + text[at + cut :])
        assert fw.to_type(str(read)) == read


def test_a_name_that_is_no_identifier_is_quoted_as_in_json():
    type_ = fw.to_type({"dense/w": "int32", 'say "hi"\n': "bool", "größe": "str", "": "bool"})
    assert str(type_) == r'<""=bool,"dense/w"=int32,größe=str,"say \"hi\"\n"=bool>'


def test_formatted_spreads_structs_over_lines():
    text = fw.to_type("(<a=int32,b={<float32[?],<>>*}@CLIENTS> -> bool)").formatted()
    assert text == "(<\n  a=int32,\n  b={<\n    float32[?],\n    <>\n  >*}@CLIENTS\n> -> bool)"


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("", "found the end"),
        ("float", "at character 1, found 'float'"),
        ("float32[3", "expected ',' or ']'"),
        ("float32[-1]", "a size or '?'"),
        ("int32[" + "9" * 19 + "]", "A shape must be"),
        ("int32[" + "1," * 64 + "1]", "up to 64 sizes"),
        ("{int32}", "expected '@'"),
        ("int32@HOME", "SERVER or CLIENTS"),
        ("<a=int32,a=bool>", "'a' recurs"),
        ("<1=int32>", "double quotes"),
        ('<"a=int32>', "double quotes"),
        ("int32 int32", "expected the end"),
        ("int32@SERVER*", "cannot hold placed values"),
    ],
)
def test_mistakes_are_named(text, phrase):
    with refused(TypeError, phrase, line="to_type"):
        fw.to_type(text)


@pytest.mark.parametrize(
    "nested",
    [
        lambda n: "<" * n + "int32" + ">" * n,
        lambda n: "int32" + "*" * n,
        lambda n: "( -> " * n + "int32" + ")" * n,
        lambda n: "<" * 50 + "int32" + "*" * (n - 75) + ">" * 50 + "*" * 25,
    ],
)
def test_depth_is_limited(nested):
    deepest = fw.to_type(nested(MAX_DEPTH))
    assert str(deepest) == nested(MAX_DEPTH)
    assert deepest.is_equivalent_to(nested(MAX_DEPTH))
    for depth in (MAX_DEPTH + 1, 500_000):
        with refused(ValueError, "100 levels") as caught:
            fw.to_type(nested(depth))
        assert len(caught.value.message) < 300


def test_length_is_limited():
    with refused(ValueError, "at most 4,194,304 characters"):
        fw.to_type("<" + "int32," * MAX_LENGTH + "int32>")
    with refused(ValueError, "double quotes") as caught:
        fw.to_type('"' + "a" * (MAX_LENGTH - 1))
    assert len(caught.value.message) < 300
