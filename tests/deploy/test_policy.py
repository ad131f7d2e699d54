"""Each key of a site's policy, as `Site.check` applies it to a real offer."""

import jax.numpy as jnp
import pytest

import fedweave as fw
from fedweave.deploy import Coordinator, Policy, Site
from tests.deploy import operators

DATA = operators.readings().select(["north"])
CHOLESKY = "lapack_spotrf_ffi", "cusolver_potrf_ffi"


def sending(aggregate, function=lambda x: x.astype("int32")):
    @fw.federated_computation("{float32[20,20]}@CLIENTS")
    def program(values):
        return aggregate(fw.federated_map(function, values))

    return program


PROGRAMS = {
    "plain": lambda: sending(fw.federated_sum),
    "secure": lambda: sending(lambda x: fw.federated_secure_sum_bitwidth(x, 8)),
    "collect": lambda: sending(fw.federated_collect),
    "cholesky": lambda: sending(fw.federated_sum, lambda x: jnp.linalg.cholesky(x)),
}


@pytest.fixture
def check(tmp_path):
    operators.found_federation(tmp_path)
    roster = tmp_path / "roster.toml"

    def review(program, **policy):
        hub.offer("trial", [PROGRAMS[program]()], [hub.data(DATA.batch_type).batches(5)], 10)
        parts = tmp_path / "north", roster, DATA, tmp_path / "out"
        return Site(hub.address, *parts, approve=bool, policy=Policy(**policy)).check()

    with Coordinator("127.0.0.1:0", tmp_path / "hub", roster) as hub:
        yield review


@pytest.mark.parametrize(
    ("program", "key", "allowing", "refusing", "said"),
    [
        ("plain", "min_cohort", 2, 3, "cohort of 2 is below"),
        ("plain", "plain", True, False, "outside the secure sum"),
        ("collect", "collect", True, False, "collects single sites' values"),
        ("plain", "max_rounds", 10, 9, "asks for 10 rounds"),
        ("plain", "max_upload_mb", 0.0016, 0.0015, "uploads 0.0016 MB"),
        ("plain", "max_download_mb", 1, 0.0001, "past the limit of 100"),
        ("cholesky", "custom_calls", CHOLESKY, CHOLESKY[1:], CHOLESKY[0]),
    ],
)
def test_a_key_allows_and_refuses(check, program, key, allowing, refusing, said):
    assert check(program, **{key: allowing}).manifest.run == "trial"
    with pytest.raises(fw.FedweaveError, match=said):
        check(program, **{key: refusing})


def test_the_operator_is_told_what_leaves_and_how(check):
    secure = str(check("secure", plain=False))
    assert "14 rows" in secure and "for 1 epoch in batches of 5" in secure
    assert "learns only the sites' total: 400 numbers\n    int32[20,20]" in secure
    assert "simulated" not in secure and "in the clear" not in secure
    assert "in the clear" in str(check("plain"))
    assert "COLLECTED" in str(check("collect", collect=True))


def test_version_1_is_read():
    assert Policy.of(operators.GOLDEN / "policy.toml") == Policy(
        min_cohort=3,
        plain=False,
        collect=True,
        custom_calls=("shape_assertion",),
        max_rounds=120,
        max_download_mb=50,
        max_upload_mb=0.5,
    )


def test_a_budget_is_read():
    budget = Policy(unit="patient", epsilon=2, delta=1e-6, seeds=False, unverified=True)
    assert Policy.of(operators.GOLDEN.with_name("golden_budget_v1.toml")) == budget


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "empty"),
        ("version = 2", "version"),
        ("min_cohrt = 3", "min_cohort"),
        ("min_cohort = 0", "min_cohort"),
        ('plain = "no"', "plain"),
        ("max_upload_mb = nan", "max_upload_mb"),
        ("epsilon = 1", "lacks unit and delta"),
        ('unit = "row"\nepsilon = 1\ndelta = 1', "delta"),
        ('unit = "row"\nepsilon = inf\ndelta = 1e-5', "epsilon"),
        ('unit = "row"\nepsilon = nan\ndelta = 1e-5', "epsilon"),
        ('unit = ""\nepsilon = 1\ndelta = 1e-5', "unit"),
        ('unit = "client"\nepsilon = 1\ndelta = 1e-5', "cannot see the noise"),
        ("plain = False", "true and false in lower case"),
    ],
)
def test_a_mistake_never_falls_back_on_the_defaults(tmp_path, text, said):
    (path := tmp_path / "policy.toml").write_text(text)
    with pytest.raises(fw.FedweaveError, match=said):
        Policy.of(path)
