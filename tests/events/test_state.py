import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextcell.events.device_record import SNAPSHOT_EVERY, WINDOW
from nextcell.events.errors import NextcellError
from nextcell.events.keys import keys_of
from nextcell.events.state import State
from nextcell.stream.engine import Engine
from nextcell.stream.settings import EngineSettings
from tests.samples import batch, messages_of, records_of, restored, run, windows_in

WALK = batch(*(("p", f"cell {n}", n) for n in range(100)))


def written(events, size, state=None, **settings):
    """A changelog with a checkpoint after each batch."""
    steps = run(Engine(EngineSettings(batch_size=size, **settings)), events, state or State())
    return [record for step in steps for record in records_of(step.change)]


def compacted(changelog):
    last = {key: place for place, (key, _) in enumerate(changelog)}
    return [changelog[place] for place in sorted(last.values())]


def test_a_restored_state_goes_on_exactly_as_the_original(events, model):
    engine, state = Engine(EngineSettings(), model), State()
    run(engine, events[:5000], state)
    copy = restored(records_of(state))
    assert messages_of(engine.step(events[5000:], copy)) == messages_of(engine.step(events[5000:], state))


@given(st.integers(1, 20), st.integers(3, 300), st.booleans())
def test_a_changelog_that_ends_anywhere_goes_on_as_if_whole(size, length, is_compacted):
    changelog = written(WALK, size)[:length]
    state = restored(compacted(changelog) if is_compacted else changelog)
    held = windows_in(state).get("p", ([], []))[1]
    steps = run(Engine(EngineSettings()), WALK, state)
    assert steps[0].already_applied == (held[-1] // 10**6 + 1 if held else 0)
    assert windows_in(state) == {"p": (WALK.cell[-WINDOW:].tolist(), WALK.time[-WINDOW:].tolist())}


@given(st.integers(1, 20), st.integers(1, 20), st.integers(1, 100), st.randoms())
def test_an_evicted_writer_never_leaves_a_hole_in_a_window(size, other_size, reached, random):
    writers, state = [written(WALK, size), written(WALK[:reached], other_size)], State()
    while writers := [records for records in writers if records]:
        state.restore(*random.choice(writers).pop(0))
        for _, times in windows_in(state).values():
            assert times == WALK.time[: times[-1] // 10**6 + 1][-WINDOW:].tolist()
    assert windows_in(state)["p"][1][-1] == WALK.time[-1]


def test_most_moves_write_only_the_arrivals_since_the_snapshot():
    sizes = [len(value) for key, value in written(WALK, 1) if key.endswith(b"p") and key != b"\xffp"]
    assert sum(size > 200 for size in sizes) <= len(WALK) // SNAPSHOT_EVERY


def test_a_window_that_begins_anew_leaves_nothing_of_the_old_one():
    events = batch(*(("p", f"cell {n}", n) for n in range(20)), ("p", "later", 10_000))
    stored = b"".join(value for _, value in compacted(written(events, 1, retention="1h")))
    assert [key.tobytes() in stored for key in keys_of(["cell 10", "cell 19", "later"])] == [
        False,
        False,
        True,
    ]


def test_a_record_without_its_snapshot_is_rebuilt_from_the_input():
    state = restored(record for record in written(WALK, 3) if record[0] != b"\xffsp")
    assert run(Engine(EngineSettings()), WALK, state)[0].already_applied == 0
    assert windows_in(state) == windows_in(restored(written(WALK, 3)))


def test_a_late_write_of_an_older_window_is_not_taken():
    older = written(WALK[:10], 10, state := State())
    written(WALK[10:20], 10, state)
    newer = state.records()
    assert [state.restore(key, value) for key, value in older[-3:]] == [False] * 3
    assert state.records() == newer


def test_a_removal_is_written_as_tombstones_for_all_of_a_window():
    changelog = written(WALK, 3, state := State()) + records_of(state.removal(["p"]))
    assert [value for key, value in compacted(changelog) if key in (b"p", b"\xffsp")] == [None, None]
    assert (restored(changelog).devices, restored(changelog).snapshots) == ({}, {})


def test_state_from_a_later_format_is_refused():
    with pytest.raises(NextcellError, match="upgrade nextcell"):
        State().restore(b"p", b"\x02" + bytes(95))
