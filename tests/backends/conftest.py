import jax
import pytest

from fedweave.backends.shards.work import ClientWork


@pytest.fixture
def compilations():
    """Grows by an entry each time that XLA compiles."""
    seen = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def driven(monkeypatch):
    """Collects the position of each client that leaves the compiled loop for the host."""
    positions, drive = [], ClientWork._driven

    def watched(self, shard, chunk, *rest):
        positions.extend(chunk.tolist())
        return drive(self, shard, chunk, *rest)

    monkeypatch.setattr(ClientWork, "_driven", watched)
    return positions
