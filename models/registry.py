"""Numbered, immutable models in a folder or an object store, and a pointer to the current one.

Object stores cannot rename a folder, so a version appears when its manifest does, which is written last.
"""

import os
import re
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import fsspec
import orjson

from nextcell.events.errors import NextcellError
from nextcell.events.settings import require
from nextcell.models.manifest import MANIFEST, DamagedError, Manifest, read_versioned, version_name

if TYPE_CHECKING:
    import torch

    from nextcell.models.model import Model

FORMAT_VERSION = 1
_POINTER = "current.json"
_VERDICT = "verdict.json"
_CLAIM = "claim"
_MOST_HISTORY = 100


@dataclass(frozen=True)
class Pointer:
    history: list[int]  # the versions that have been current, the present one last
    stamp: str  # new with each change, since a registry that was made anew reuses its numbers


def first_usable(
    versions: Sequence[int], load: Callable[[int], "Model"]
) -> tuple["Model", dict[int, NextcellError]]:
    """The first that loads, and why those before it did not. If none does, the first one's error."""
    refusals: dict[int, NextcellError] = {}
    for version in versions:
        try:
            return load(version), refusals
        except NextcellError as error:
            refusals[version] = error
    raise refusals[versions[0]]


class Registry:
    def __init__(self, location: str, trusted: Collection[str] = ()) -> None:
        """`trusted` names the outside code that loading a model may import."""
        self._trusted = trusted
        self.location = re.sub(r"//[^/]*@", "//", location)  # for messages: without any password
        require(bool(location.strip()), "--models is empty; name a folder or a URL")
        self._local = "://" not in location or location.startswith("file://")
        try:
            if self._local:  # fsspec would read meaning into characters such as "::"
                self._files = fsspec.filesystem("file")
                self._root = Path(location.removeprefix("file://")).expanduser().absolute().as_posix()
            else:  # with no listing cache, since other machines write here
                self._files, self._root = fsspec.core.url_to_fs(location, use_listings_cache=False)
        except (ImportError, ValueError, OSError) as error:
            raise NextcellError(f"cannot open the registry {self.location}: {error}") from error

    def versions(self) -> list[int]:
        with self._access():
            return [
                version for version in self._claimed() if self._files.exists(self._path(version, MANIFEST))
            ]

    def pointer(self) -> Pointer:
        with self._access():
            try:
                content = self._files.cat_file(f"{self._root}/{_POINTER}")
            except FileNotFoundError:
                return Pointer([], "")
        name = f"{self.location}/{_POINTER}"
        with suppress(DamagedError):
            document = read_versioned(content, name, FORMAT_VERSION)
            history = document.get("history")
            if isinstance(history, list) and all(type(version) is int for version in history):
                return Pointer(history, str(document.get("stamp")))
        raise DamagedError(f"{name} is damaged; nextcell models promote VERSION writes it anew")

    def history(self) -> list[int]:
        return self.pointer().history

    def named(self, version: str) -> int:
        """The number of a stored version that is written like v0007, or 7."""
        require(
            bool(re.fullmatch(r"v?[0-9]{1,9}", version)), f'"{version}" is not a version; write it like v0007'
        )
        number = int(version.removeprefix("v"))
        require(
            number in self.versions(), f"{self.location} has no version {version}; see nextcell models list"
        )
        return number

    def current(self) -> int | None:
        return next(reversed(self.history()), None)

    def manifest(self, version: int) -> Manifest:
        with self._reading(version):
            return Manifest.unpack(self._files.cat_file(self._path(version, MANIFEST)))[0]

    def load(self, version: int, device: "torch.device") -> "Model":
        from nextcell.models.saved import from_files  # listing and rolling back need no torch

        with self._reading(version):
            return from_files(
                lambda name: self._files.cat_file(self._path(version, name)), version, device, self._trusted
            )

    def load_current(self, device: "torch.device") -> "Model | None":
        version = self.current()
        return None if version is None else self.load(version, device)

    def publish(self, model: "Model", verdict: str) -> "Model":
        """Add a version without making it current. `verdict` says why it was or was not promoted."""
        from nextcell.models.saved import to_files

        with self._access():
            version = self._claim()
            record = {"format_version": FORMAT_VERSION, "verdict": verdict}
            for name, content in {_VERDICT: orjson.dumps(record), **to_files(model)}.items():
                self._write(self._path(version, name), content)
        return replace(model, version=version)

    def verdict(self, version: int) -> str:
        with self._reading(version):
            content = self._files.cat_file(self._path(version, _VERDICT))
            return str(read_versioned(content, _VERDICT, FORMAT_VERSION).get("verdict"))

    def promote(self, version: int) -> None:
        try:
            history = self.history()
        except DamagedError:
            history = []
        if history[-1:] != [version]:
            self._point([*history, version][-_MOST_HISTORY:])

    def lineage(self) -> list[int]:
        """The current version, then those that were current before it and are still here, latest first."""
        history, present = self.history(), set(self.versions())
        return list(dict.fromkeys([*history[-1:], *(v for v in reversed(history) if v in present)]))

    def roll_back(self, version: int) -> None:
        """Undo every promotion since this version's, so that a second rollback goes further back."""
        history = self.history()
        self._point(history[: len(history) - history[::-1].index(version)])

    def check_writable(self) -> None:
        """Better to learn this before training than after."""
        self.pointer()
        with self._access():
            self._make_folder(self._root)
            self._files.pipe_file(probe := f"{self._root}/{uuid.uuid4().hex}.tmp", b"")
            self._files.rm_file(probe)

    def prune(self, keep: int) -> None:
        versions = self.versions()
        # The newest stays too, so that its number is never given out again.
        protected = {*self.lineage()[:2], *versions[-1:]}
        surplus = [version for version in versions if version not in protected][
            : max(len(versions) - keep, 0)
        ]
        with self._access():
            # A folder without a manifest, overtaken by this many versions, is one whose trainer died.
            abandoned = [
                v for v in self._claimed() if v not in versions and sum(w > v for w in versions) >= keep
            ]
            for version in surplus + abandoned:
                with suppress(FileNotFoundError):  # first, so that nobody loads half a version
                    self._files.rm_file(self._path(version, MANIFEST))
                with suppress(FileNotFoundError):  # another pruner was faster
                    self._files.rm(self._path(version), recursive=True)

    def _point(self, history: list[int]) -> None:
        pointer = {
            "format_version": FORMAT_VERSION,
            "history": history,
            "stamp": uuid.uuid4().hex,
        }
        with self._access():
            self._write(f"{self._root}/{_POINTER}", orjson.dumps(pointer))

    def _claimed(self) -> list[int]:
        try:
            paths = self._files.ls(self._root, detail=False)
        except FileNotFoundError:
            return []
        return sorted(int(match[1]) for path in paths if (match := re.search(r"/v(\d{4,9})/?$", path)))

    def _claim(self) -> int:
        """Creating a file that must not exist yet gives two trainers different numbers."""
        version = max(self._claimed(), default=0)
        while True:
            version += 1
            self._make_folder(self._path(version))
            with suppress(FileExistsError):
                with self._files.open(self._path(version, _CLAIM), "xb") as claim:
                    claim.write(b"")
                return version

    def _make_folder(self, path: str) -> None:
        if self._local:  # an object store has no folders, and would make a bucket of a misspelt name
            self._files.makedirs(path, exist_ok=True)

    def _write(self, path: str, content: bytes) -> None:
        """Readers see the old content or the new. An object store's upload is atomic by itself."""
        if not self._local:
            self._files.pipe_file(path, content)
            return
        draft = Path(f"{path}.{uuid.uuid4().hex}.tmp")
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)

    def _path(self, version: int, *name: str) -> str:
        return "/".join([self._root, version_name(version), *name])

    @contextmanager
    def _access(self) -> Iterator[None]:
        try:
            yield
        except NextcellError:
            raise
        except Exception as error:  # each store's client has exceptions of its own
            reason = getattr(error, "strerror", None) or repr(error)
            raise NextcellError(f"cannot use the registry {self.location}: {reason}") from error

    @contextmanager
    def _reading(self, version: int) -> Iterator[None]:
        model = f"model {version_name(version)} in {self.location}"
        with self._access():
            try:
                yield
            except FileNotFoundError as error:
                missing = str(error.filename or error).rpartition("/")[2]
                raise DamagedError(f"cannot load {model}: {missing} is missing") from error
            except NextcellError as error:
                raise type(error)(f"cannot load {model}: {error}") from error
