"""Prefix trees: rows that begin alike, such as a prompt's replies, go through the blocks as one sequence.

Each token that a row has in common with the row before it is computed once, and gets the gradients of both.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gptcli.model.architecture import Architecture


class PrefixTree(NamedTuple):
    own: Tensor  # (batch, time): the places that are the tree's nodes, which are numbered in reading order
    nodes: Tensor  # (batch, time): each place's node

    @classmethod
    def of(cls, inputs: Tensor, lengths: Tensor) -> "PrefixTree":
        present = torch.arange(inputs.shape[1]) < lengths[:, None]
        own = present.clone()
        own[1:] &= ~((inputs[1:] == inputs[:-1]) & present[:-1]).cummin(1).values
        numbers = own.flatten().cumsum(0).view_as(own) - 1
        return cls(own, (numbers * own).cummax(0).values)

    @property
    def size(self) -> int:
        return int(self.own.sum())

    def cuts(self, lengths: Tensor, most_nodes: int) -> Iterator[slice]:
        """Runs of rows whose own trees have at most this many nodes, unless one row has more."""
        first = size = 0
        for row, (added, length) in enumerate(zip(self.own.sum(1).tolist(), lengths.tolist(), strict=True)):
            if (size := size + added) > most_nodes and row > first:
                yield slice(first, row)
                first, size = row, length
        yield slice(first, len(lengths))


def largest_tree(arch: Architecture) -> int:
    """The most nodes that the kernels take. A sliding window cannot skip a branch."""
    return min(arch.window(layer) or arch.context for layer in range(arch.layers))
