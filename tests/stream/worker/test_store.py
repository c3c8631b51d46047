from types import SimpleNamespace

import pytest

from nextcell.events.state import State
from nextcell.stream.engine import Engine
from nextcell.stream.settings import EngineSettings
from nextcell.stream.worker.store import Shard
from tests.samples import batch, records_of, run


@pytest.mark.parametrize("by_the_owner", [True, False])
def test_a_deletion_counts_unless_its_writer_had_fallen_behind(by_the_owner):
    engine, state = Engine(EngineSettings()), State()
    run(engine, batch(("p", "A", 1)), state)
    evicted = state.partition
    run(engine, batch(("p", "B", 2), first_offset=1), state)
    deletion = State({"p": b""}, partition=state.partition if by_the_owner else evicted)
    (mark, tombstone), shard = records_of(deletion), Shard()
    changelog = [*records_of(state), mark, *records_of(State(partition=state.partition)), tombstone]
    shard.restore([SimpleNamespace(offset=at, key=k, value=v) for at, (k, v) in enumerate(changelog)])
    assert shard.state.devices == ({} if by_the_owner else state.devices)
    repair = shard.take_due(len(changelog))
    assert (repair is None) if by_the_owner else (repair.devices == state.devices)
