import html.parser

import jax.numpy as jnp
import pytest

import fedweave as fw
from fedweave.cli import main
from tests.compiler import golden


@fw.federated_computation(
    {"x": "{float32[3]}@CLIENTS", "n": "{int32}@CLIENTS", "tag": "{str}@CLIENTS"}, "float32"
)
def survey(data, scale):
    def centre(x, mean):
        return x - mean

    mean = fw.federated_mean(data["x"])
    count = fw.federated_secure_sum(data["n"], 10)
    centred = fw.federated_map(centre, (data["x"], fw.federated_broadcast(mean)))
    scaled = fw.federated_map(jnp.multiply, (centred, fw.federated_value(scale, fw.CLIENTS)))
    return count, fw.federated_collect((scaled, data["tag"])), centred


def test_the_text_names_everything_that_travels():
    lines = [line for line in str(fw.explain(survey)).splitlines() if " at /" not in line]
    assert lines[1:] == EXPECTED.splitlines()
    assert f"at {__file__}" in str(fw.explain(survey))


EXPECTED = """
Phase 1 of 2
  The server runs mean_zero, max_input, sum_zero
  Broadcast to each client: nothing
  Each client runs bounded
    simulated as: one compiled loop
  Leaving each client: 16 bytes
    federated_mean, plain: the server can see each client's value
      value  float32[3]  12 bytes
    federated_secure_sum, secure: the server learns only the total (no cryptography when simulated)
      value  int32  4 bytes

Phase 2 of 2
  The server runs mean_report
  Broadcast to each client: 16 bytes
    value           float32[3]  12 bytes
    argument.scale  float32      4 bytes
  Each client runs centre, multiply
    simulated as: one compiled loop
  Leaving each client: 12 bytes, and values whose size varies
    federated_collect, collected: the server receives each client's raw value, unprotected
      value[0]  float32[3]     12 bytes
      value[1]  str         size varies

At the end, the server runs sum_report

Results that stay at the clients
  result[2]  float32[3]  12 bytes
"""


def test_a_process_shows_its_round(fed_avg):
    [phase] = fw.explain(fed_avg).phases
    assert [(item.path, item.bytes) for item in phase.broadcast] == [
        ("argument.state.params.b", 12),
        ("argument.state.params.w", 48),
    ]
    assert {upload.protection for upload in phase.uploads} == {"plain"}
    assert phase.strategy == "one compiled loop, with short batches masked"


@pytest.mark.parametrize(
    ("local", "reason"),
    [
        (
            lambda x: jnp.fft.fft(x).real[0],
            "exact shapes where sizes differ, because of fft of an array with rows",
        ),
        (
            fw.python_computation(lambda x: 1.0, result="float32", name="mine"),
            "the host kernel mine",
        ),
    ],
)
def test_it_says_why_clients_are_driven_from_the_host(local, reason):
    program = fw.federated_computation(
        lambda data: fw.federated_sum(fw.federated_map(local, data)), "{float32[?]}@CLIENTS"
    )
    assert reason in str(fw.explain(program))


def test_a_program_with_no_clients():
    assert "nothing leaves them" in str(fw.explain(fw.jax_computation(lambda: 1)))


def test_a_broadcast_that_is_a_result_is_shown():
    explanation = fw.explain(fw.federated_computation(fw.federated_broadcast, "int8[3]@SERVER"))
    assert [(item.path, item.bytes) for item in explanation.kept] == [("result", 3)]


def test_users_text_stays_text():
    name = "<script>\x1b[2J"
    host = fw.python_computation(lambda x: x, "int32", result="int32", name=name)
    program = fw.federated_computation(
        lambda data: fw.federated_sum({name: fw.federated_map(host, data)}), "{int32}@CLIENTS"
    )
    tags, words = [], []
    parser = html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), words.append
    parser.feed(fw.explain(program)._repr_html_())
    assert "script" not in tags
    assert 'value."<script>\\u001b[2J"  int32  4 bytes' in words
    assert "\x1b" not in str(fw.explain(program))


def test_the_command_needs_no_host_kernel(capsys):
    path = min(golden.FOLDER.glob("process_*.fw"))
    with pytest.raises(SystemExit) as ended:
        main(["explain", str(path)])
    printed = capsys.readouterr().out
    assert ended.value.code == 0
    assert f"SHA-256: {path.read_bytes()[12:44].hex()}" in printed
    assert "federated_secure_sum, secure" in printed
    assert "shout (host)" in printed


def test_the_command_reports_a_damaged_file(tmp_path, capsys):
    (tmp_path / "cut.fw").write_bytes(b"FEDWEAVE")
    with pytest.raises(SystemExit) as ended:
        main(["explain", str(tmp_path / "cut.fw")])
    assert ended.value.code == 2
    assert capsys.readouterr().err.endswith("cut.fw: it is truncated, at 8 bytes.\n")
