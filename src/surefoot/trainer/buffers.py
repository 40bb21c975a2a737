"""Undoing what a forward pass did to a model's buffers, such as BatchNorm's statistics."""

import operator

import torch
from torch import Tensor, nn

from surefoot import _torch


class BufferBackup:
    def __init__(self, model: nn.Module) -> None:
        tables = map(_torch.buffer_table, model.modules())
        self._slots = [(table, name) for table in tables for name in table]
        self._seen: list[Tensor | None] = []
        self._live: list[Tensor] = []
        self._copies: list[Tensor] = []

    def take(self) -> None:
        if not self._slots:
            return
        current = [owner[name] for owner, name in self._slots]
        if len(current) != len(self._seen) or not all(map(operator.is_, current, self._seen)):
            self._seen = current
            # Through .data, so that putting values back does not upset autograd's checks.
            self._live = [buffer.data for buffer in current if buffer is not None]
            self._copies = [buffer.clone() for buffer in self._live]
        else:
            _torch.copy_each(self._copies, self._live)

    def put_back(self) -> None:
        for (owner, name), buffer in zip(self._slots, self._seen, strict=False):
            owner[name] = buffer
        for live, copy in zip(self._live, self._copies, strict=True):
            # Constant buffers may be expanded views, which cannot be written to.
            # Comparing would wait for a GPU, so there it is done for those alone.
            writable = live.is_sparse or (live.is_cuda and live.is_contiguous())
            if writable or not torch.equal(live, copy):
                live.copy_(copy)
