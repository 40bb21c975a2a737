"""One binary tree over a batch's micro-batches, whose sum has the same bits whoever adds what."""

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

Span = tuple[int, int]
"""A subtree: its first leaf, and its width, a power of two that divides the first leaf's index."""


class TreeSum(Generic[T]):
    """Takes subtrees from left to right, and adds each pair of siblings as soon as it has both.

    It holds at most two values for each level of the tree.
    """

    def __init__(self, add: Callable[[T, T], T]) -> None:
        self.nodes: list[tuple[Span, T]] = []
        self._add = add

    def push(self, span: Span, value: T) -> None:
        start, width = span
        while start % (2 * width) and self.nodes and self.nodes[-1][0] == (start - width, width):
            value = self._add(self.nodes.pop()[1], value)
            start, width = start - width, 2 * width
        self.nodes.append(((start, width), value))

    def total(self) -> T:
        """The root, once every leaf from 0 on has been pushed."""
        value = self.nodes.pop()[1]
        while self.nodes:
            value = self._add(self.nodes.pop()[1], value)
        return value
