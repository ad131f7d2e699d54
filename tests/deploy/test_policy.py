"""Each key of a site's policy, as `Site.check` applies it to a real offer."""

import jax.numpy as jnp
import numpy as np
import pytest

import fedweave as fw
from fedweave.deploy import Coordinator, Policy, Site
from tests.deploy import operators
from tests.deploy.federations import COHORT, federation, own_total, plain_total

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


@pytest.mark.parametrize(
    ("parameter", "weight", "said"),
    [
        ("int32@SERVER", lambda _: fw.federated_client_index(), "site's position"),
        ("{int32}@CLIENTS", lambda weight: weight, "may set for each site"),
        ("int32@SERVER", fw.federated_broadcast, None),
    ],
)
def test_the_operator_is_told_when_a_secure_sum_can_single_the_site_out(
    check, monkeypatch, parameter, weight, said
):
    @fw.federated_computation(COHORT, parameter)
    def program(cohort, given):
        both = fw.federated_map(own_total, cohort), weight(given)
        return fw.federated_secure_sum(fw.federated_map(lambda n, w: n * w, both), 999)

    monkeypatch.setitem(PROGRAMS, "own", lambda: program)
    review = " ".join(str(check("own")).split())
    assert said in review and "its values can leave" in review if said else "BUT" not in review


def test_the_operator_is_told_that_a_sketch_shows_its_strings(check, monkeypatch):
    names = fw.analytics.heavy_hitters("<name=str[?]>", protection=fw.analytics.secure())
    monkeypatch.setitem(PROGRAMS, "own", lambda: names)
    assert "reads every string" in str(check("own"))


def test_an_approval_holds_for_its_policy_alone(tmp_path):
    asked = []
    with federation(tmp_path, ["a", "b"]) as real:
        real.offer(plain_total)
        for policy, count in (Policy(max_rounds=5000), 2), (Policy(max_rounds=5000), 2), (None, 4):
            real.start(policy=policy, approve=lambda review: not asked.append(review))
            real.ready()
            assert len(asked) == count
            real.stop("a"), real.stop("b")


def test_max_total_rounds_counts_the_calls_of_all_runs(tmp_path):
    with federation(tmp_path, ["a", "b"]) as real:
        real.start(policy=Policy(max_rounds=1, max_total_rounds=2))
        for run in "first", "second", "third":
            real.coordinator.offer(run, [plain_total], [real.cohort], 1)
            real.ready()
            if run != "third":
                assert real.call(plain_total, real.cohort) == 32
        with pytest.raises(fw.FedweaveError, match="max_total_rounds, 2, are used up"):
            real.call(plain_total, real.cohort)


def test_data_of_another_type_is_refused_by_its_one_field(tmp_path):
    rows = fw.data.ClientData.from_arrays({"x": np.ones((2, 8, 8)), "y": [1, 2]}, ["a"] * 2)
    with federation(
        tmp_path, ["a", "b"], rows.map(lambda b: b | {"x": b["x"].reshape(-1, 64)})
    ) as real:
        real.offer(plain_total)
        site = Site(
            real.coordinator.address,
            real.identities["a"],
            real.roster,
            rows,
            tmp_path / "o",
            approve=bool,
        )
        with pytest.raises(
            fw.FedweaveError, match=r"fit: x must be float32\[\?,64\], and is float32\[\?,8,8\]\."
        ):
            site.check()
