"""Host transfers that go on through the I/O tiles while the other tiles compute."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

from . import _native
from ._enums import OverlapMode
from ._native import Error
from ._reports import Stats

if TYPE_CHECKING:
    from ._options import Choices


class Transfer(NamedTuple):
    """A tensor of one part of a call, which the model asks to overlap."""

    bytes: int
    mode: OverlapMode
    is_output: bool


def overlapping(transfers: list[Transfer], choices: Choices, settings: _native.Settings) -> list[Transfer]:
    """Those that can overlap. The I/O tiles hold one part of each."""
    if transfers and not (choices.io_tiles and choices.is_sharded):
        _native.log("no transfer overlaps, since that needs TensorLocations.numIOTiles and ShardedExecution")
        return []
    # In any other mode, few of the parts have an output to send.
    moving = [each for each in transfers if not each.is_output or choices.output_mode == "All"]
    needed, room = sum(each.bytes for each in moving), choices.io_tiles * settings.tile_bytes
    if needed > room:
        raise Error(f"the transfers that overlap need {needed} bytes, but {choices.io_tiles} I/O tiles have {room}")
    return moving


def with_overlap(stats: Stats, transfers: list[Transfer], choices: Choices) -> Stats:
    """Takes off the link's time what passes while another part is computed. A loop's first part waits for its own."""
    hidden = beside = 0.0
    for each in transfers:
        spans_updates = each.mode == OverlapMode.OverlapDeviceIterationLoop
        trips = choices.gradient_accumulation * (choices.device_iterations if spans_updates else 1)
        share = 1 - 1 / trips
        hidden += share * stats.transfer_seconds * each.bytes * choices.parts / max(stats.activity.host_bytes, 1)
        beside = max(beside, share * stats.chip_seconds)
    left = max(stats.transfer_seconds - min(hidden, beside), 0.0)
    return dataclasses.replace(stats, transfer_seconds=left)
