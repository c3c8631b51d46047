import pytest

from nextcell.events.errors import NextcellError
from nextcell.events.state import State
from nextcell.stream.engine import Engine
from nextcell.stream.settings import EngineSettings
from tests.samples import batch, messages_of, run


def restored(records):
    state = State()
    assert all(state.restore(key, value) for key, value in records)
    return state


def test_a_restored_state_goes_on_exactly_as_the_original(events, model):
    engine, state = Engine(EngineSettings(), model), State()
    run(engine, events[:5000], state)
    copy = restored(state.records())
    assert messages_of(engine.step(events[5000:], copy)) == messages_of(engine.step(events[5000:], state))


def test_a_late_write_of_an_older_window_is_not_taken():
    engine, state = Engine(EngineSettings()), State()
    run(engine, batch(("p", "A", 1)), state)
    older = dict(state.records())
    run(engine, batch(("p", "B", 2), first_offset=1), state)
    newer = dict(state.records())
    assert [state.restore(key, value) for key, value in older.items()] == [True, False, False]
    assert dict(state.records()) == newer


def test_an_emptied_record_is_written_as_a_tombstone_and_removes_the_device():
    state = State({"p": b"\x01"})
    for key, value in State({"p": b""}).records():
        state.restore(key, value)
    assert state.devices == {}


def test_state_from_a_later_format_is_refused():
    with pytest.raises(NextcellError, match="upgrade nextcell"):
        State().restore(b"p", b"\x02" + bytes(95))
