"""What classify and regress take and give, whichever format carries it."""

from collections.abc import Callable, Hashable, Iterator
from operator import add
from typing import NamedTuple, TypeVar

from unflow import dtypes
from unflow.dtypes import Array, Tensors

K = TypeVar("K", bound=Hashable)


class Examples(NamedTuple):
    """Serialized `tf.Example`s, and a context that the model gets in front of each."""

    each: list[bytes]
    context: bytes


class Classes(NamedTuple):
    """The result of classify: a row of labels and a row of scores for each example."""

    labels: Array
    scores: Array

    @classmethod
    def of(cls, outputs: Tensors) -> "Classes":
        """From a signature's outputs, which may lack either `classes` or `scores`."""
        shape = outputs["classes" if "classes" in outputs else "scores"].shape
        return cls(
            outputs["classes"] if "classes" in outputs else dtypes.zeros(shape, dtypes.string),
            outputs["scores"] if "scores" in outputs else dtypes.zeros(shape, dtypes.float32),
        )

    def rows(self, head: Callable[[str], bytes], scores: list[bytes], between: bytes) -> list[bytes]:
        """Write each example's row: for each class, `head(label)` and then its encoded score."""
        heads = for_distinct(lambda label: head(label.decode(errors="replace")), self.labels.ravel().tolist())
        count, width = self.labels.shape
        cells = map(add, heads, scores)
        return list(map(between.join, zip(*[cells] * width))) if width else [b""] * count


def for_distinct(function: Callable[[K], bytes], items: list[K]) -> Iterator[bytes]:
    """Map a function over items, calling it once for each distinct item."""
    return map({item: function(item) for item in set(items)}.__getitem__, items)


def framed(head: Callable[[int], bytes], items: list[bytes]) -> Iterator[bytes]:
    """Put `head(size)` in front of each item, as a length-delimited field needs."""
    return map(add, for_distinct(head, list(map(len, items))), items)
