"""The user's own code, named as package:name."""

import pkgutil
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from nextcell.events.batch import MAX_RECORD_BYTES
from nextcell.events.decode import BadRecordError, Decoder, size_error
from nextcell.events.errors import NextcellError
from nextcell.events.settings import LogSettings, require


def imported(name: str, option: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise NextcellError(
            f"cannot import {option} {name}: {error}; is it installed or on PYTHONPATH?"
        ) from error


def decoder_for(reading: LogSettings, function_name: str | None) -> Decoder:
    if function_name is None:
        return Decoder(reading)
    require(":" in function_name, f'--decoder "{function_name}" must be written package:function')
    function = imported(function_name, "--decoder")
    require(callable(function), f"--decoder {function_name} is not a function")
    return Decoder(reading, partial(_parse_with, function))


def _parse_with(function: Callable[[bytes], object], value: bytes | None) -> Mapping[str, Any]:
    if not value or len(value) > MAX_RECORD_BYTES:
        raise size_error(value)
    try:
        record = function(value)
    except OSError as error:  # a schema registry that is away says nothing about the record
        raise NextcellError(f"--decoder could not reach what it needs: {type(error).__name__}") from error
    except Exception as error:
        raise BadRecordError("undecodable", f"--decoder raised {ascii(error)[:200]}") from error
    if not isinstance(record, Mapping):
        raise BadRecordError("undecodable", f"--decoder returned {type(record).__name__}, not a dict")
    return record
