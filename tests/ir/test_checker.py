import numpy as np
import pytest

import fedweave as fw
from fedweave.ir.checker import check
from fedweave.ir.expressions import Block, Call, Intrinsic, Lambda, Literal, Tuple, Variable
from fedweave.passes.normalise import normalise

INT, FLOAT = fw.TensorType(int), fw.TensorType(float)
one = Literal(np.array(1, "int32"), INT)
x, y, real = Variable(INT), Variable(INT), Variable(FLOAT)


def intrinsic(name, text, *options):
    return Intrinsic(name, fw.to_type(text), options)


def test_traced_and_normalised_programs_pass():
    @fw.federated_computation("{<n=int32,data=float32[?]*>}@CLIENTS", "{int32[1]}@CLIENTS")
    def program(own, keys):
        sums = fw.sequence_reduce(own.data, 0.0, lambda total, x: total + x.sum())
        count = fw.federated_secure_sum(own.n + fw.federated_client_index(), 9)
        same = fw.federated_map_all_equal(lambda a, b: a, [fw.federated_broadcast(count)] * 2)
        selected = fw.federated_select(keys, count, count, lambda table, key: table + key)
        return fw.federated_mean(sums, own.n), fw.federated_entropy(fw.SERVER), same, selected

    for expression in (program._expression, normalise(program._expression)):
        assert check(expression) is None


@pytest.mark.parametrize(
    ("expression", "phrase"),
    [
        (Lambda(x, y), "nothing binds"),
        (Tuple((Lambda(x, x), Lambda(x, one))), "twice"),
        (Block(((x, one), (x, one)), x), "twice"),
        (Block(((x, y), (y, one)), x), "before it is bound"),
        (Block(((x, x),), x), "before it is bound"),
        (Block(((real, one),), real), "a variable: expected float32, found int32"),
        (Lambda(x, x, FLOAT), "result: expected float32, found int32"),
        (Call(Lambda(real, real), one), "argument: expected float32, found int32"),
        (Call(Lambda(x, x)), "called with no argument"),
        (Call(Lambda(None, one), one), "called with int32"),
        (Literal(np.array(1.5), INT), "constant"),
        (Literal(np.zeros(2, "int32"), INT), "constant"),
        (intrinsic("federated_magic", "( -> int32)"), "no operator"),
        (intrinsic("federated_sum", "({int32}@CLIENTS -> int32@CLIENTS)"), "has type"),
        (intrinsic("federated_sum", "({bool}@CLIENTS -> bool@SERVER)"), "expected numbers"),
        (intrinsic("federated_sum", "({int32}@CLIENTS -> int32@SERVER)", 1), "options"),
        (intrinsic("federated_value", "(int32 -> int32@SERVER)"), "options"),
        (intrinsic("federated_value", "(int32 -> int32@SERVER)", "SERVER"), "placement"),
        (intrinsic("federated_entropy", "( -> uint32@SERVER)", fw.SERVER, 3), "options"),
        (intrinsic("federated_client_index", "(int32 -> {int32}@CLIENTS)"), "no argument"),
    ],
)
def test_faults_are_found(expression, phrase):
    with pytest.raises(fw.FedweaveError, match=phrase):
        check(expression)
