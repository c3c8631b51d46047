"""A model as three files, and back. Nothing in them is code, and each has a checksum."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import orjson
import safetensors.numpy
import torch

from nextcell.events.keys import keys_of
from nextcell.events.settings import require
from nextcell.models.backbones import BACKBONES
from nextcell.models.manifest import MANIFEST, Manifest, checksum
from nextcell.models.model import Model, Predictor
from nextcell.models.parts import Part, Tables
from nextcell.models.selectors import SELECTORS

WEIGHTS, CELLS = "weights.safetensors", "cells.json"

P = TypeVar("P", bound=Part)


def to_files(model: Model) -> dict[str, bytes]:
    """In the order to write them: a folder counts as a model once it has its manifest."""
    arrays: Tables = {"fingerprint": model.fingerprint}
    for role, part in (("backbone", model.predictor.backbone), ("selector", model.predictor.selector)):
        arrays |= {
            f"{role}.tables.{name}": np.ascontiguousarray(table) for name, table in part.tables.items()
        }
        arrays |= {f"{role}.state.{name}": value.cpu().numpy() for name, value in part.state_dict().items()}
    files = {WEIGHTS: safetensors.numpy.save(arrays), CELLS: orjson.dumps(list(model.cell_names.values()))}
    return files | {MANIFEST: model.manifest.pack(files)}


def from_files(read: Callable[[str], bytes], version: int, device: torch.device) -> Model:
    manifest, checksums = Manifest.unpack(read(MANIFEST))
    files = {name: read(name) for name in (WEIGHTS, CELLS)}
    for name, content in files.items():
        require(checksum(content) == checksums[name], f"{name} does not match its checksum")
    arrays = safetensors.numpy.load(files[WEIGHTS])

    def rebuild(role: str, classes: dict[str, type[P]]) -> P:
        name = manifest.settings[role]
        require(name in classes, f'this release has no {role} "{name}"')
        config = classes[name].Config(**manifest.settings[f"{role}_config"])
        part = classes[name](config, _under(arrays, f"{role}.tables."), manifest.settings["timezone"])
        part.load_state_dict({k: torch.from_numpy(v) for k, v in _under(arrays, f"{role}.state.").items()})
        return part.to(device).eval()

    predictor = Predictor(rebuild("backbone", BACKBONES), rebuild("selector", SELECTORS), device)
    names = orjson.loads(files[CELLS])
    cell_names = dict(zip(keys_of(names).tolist(), names, strict=True))
    return Model(predictor, manifest, cell_names, arrays["fingerprint"], version)


def _under(arrays: Tables, prefix: str) -> Tables:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
