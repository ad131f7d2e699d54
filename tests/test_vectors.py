"""TensorFlow Federated's recorded behaviour. Where a case has a note, Fedweave departs from it."""

import json
from pathlib import Path

import numpy as np
import pytest

import fedweave as fw


def cases(name):
    return json.loads((Path(__file__).parent / "vectors" / f"{name}.json").read_text())


def label(case):
    return f"{case['intrinsic']}-{case.get('name', '')}"


def broadcast_then_sum(value):
    return fw.federated_sum(fw.federated_broadcast(value))


def traced(case):
    name = case["intrinsic"]
    operator = broadcast_then_sum if name == "broadcast_then_sum" else getattr(fw, name)

    def body(parameters):
        remaining = iter(parameters)

        def operand(spec):
            if "placement" in spec:
                return getattr(fw, spec["placement"])
            return next(remaining) if "type" in spec else spec["const"]

        return operator(*map(operand, case["args"]))

    return fw.federated_computation(body, [spec["type"] for spec in case["args"] if "type" in spec])


def assert_matches(found, expected, type_):
    match type_:
        case fw.FederatedType(member, _, True):
            assert_matches(found, expected, member)
        case fw.FederatedType(inner) | fw.SequenceType(inner):
            for one, other in zip(found, expected, strict=True):
                assert_matches(one, other, inner)
        case fw.StructType(elements):
            assert len(found) == len(expected)
            for index, (name, child) in enumerate(elements):
                assert_matches(found[name or index], expected[name or index], child)
        case fw.TensorType(dtype) if dtype.kind == "f":
            np.testing.assert_allclose(found, np.array(expected, dtype), rtol=1e-6, strict=True)
        case fw.TensorType(dtype):
            np.testing.assert_array_equal(found, np.array(expected, dtype), strict=True)


def test_types():
    for case in cases("types"):
        target, source = fw.to_type(case["target"]), fw.to_type(case["source"])
        assert (str(target), str(source)) == (case["target"], case["source"])
        assert target.is_assignable_from(source) == case["assignable"], case
        assert target.is_equivalent_to(source) == case["equivalent"], case


@pytest.mark.parametrize("case", cases("signatures"), ids=label)
def test_signatures(case):
    expected = case["result"]
    if "note" in case:
        # An unplaced zero is placed with its sequence. Mean, min and max refuse unknown sizes.
        expected = "{float32}@CLIENTS" if case["intrinsic"] == "sequence_reduce" else None
    if expected is None:
        with pytest.raises(TypeError) as caught:
            traced(case)
        assert isinstance(caught.value, fw.FedweaveError)
        assert __file__ in str(caught.value)
    else:
        assert str(traced(case).type_signature.result) == expected


@pytest.mark.parametrize("case", cases("values"), ids=label)
def test_values(case, backend):
    computation = traced(case)
    assert str(computation.type_signature.result) == case["result_type"]
    arguments = [spec["value"] for spec in case["args"] if "type" in spec]
    with fw.using(num_clients=case.get("num_clients")):
        # Every other note marks a silent overflow, division by zero or unchecked input.
        if "reduce_result" not in case and ("note" in case or case.get("error")):
            with pytest.raises(ValueError) as caught:
                computation(arguments)
            assert isinstance(caught.value, fw.FedweaveError)
            assert caught.value.location.file == __file__
        else:
            expected = case.get("reduce_result", case.get("result"))
            assert_matches(computation(arguments), expected, computation.type_signature.result)
