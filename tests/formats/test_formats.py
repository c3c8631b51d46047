import gzip
from pathlib import Path

import orjson
import pytest
import torch

from nextcell.models.registry import Registry
from nextcell.stream.engine import Engine
from nextcell.stream.settings import EngineSettings
from tests.samples import assert_same_decisions, batch, messages_of, restored


@pytest.mark.parametrize("version", ["v1"])
def test_what_was_stored_in_each_format_still_gives_the_same_decisions(version):
    folder = Path(__file__).with_name(version)
    sample = orjson.loads(gzip.decompress((folder / "state.json.gz").read_bytes()))
    state = restored((bytes.fromhex(key), bytes.fromhex(value)) for key, value in sample["records"])
    engine = Engine(EngineSettings(), Registry(str(folder / "registry")).load_current(torch.device("cpu")))
    step = engine.step(batch(*sample["events"], first_offset=sample["next_offset"]), state)
    assert_same_decisions(*({m["id"]: m for m in found} for found in (messages_of(step), sample["messages"])))
    assert len(step.labels) > 80
