"""Blocks of encoded rows, as they are cached between passes."""

from dataclasses import dataclass, replace

from bigglm.core.arrays import Array, Floats, Ints
from bigglm.design.factors import Factor
from bigglm.design.layout import EncodedColumns, Layout
from bigglm.design.model_frame import ModelFrame


@dataclass(frozen=True)
class Block:
    """A batch of rows, encoded as the numbers and level codes that a pass reads."""

    y: Array
    weight: Floats | None
    offset: Array | None
    columns: EncodedColumns
    frequency: Floats | None = None
    keys: tuple[Array, ...] = ()
    time: Floats | None = None
    # The cross-validation fold of all rows in the block.
    fold: int = 0
    # The rows are sorted by key, and no other block contains any of their keys.
    has_complete_groups: bool = False

    @property
    def nbytes(self) -> int:
        arrays: tuple[Array | None, ...]
        arrays = (self.y, self.weight, self.offset, *self.columns.numbers, *self.columns.codes)
        arrays += (self.frequency, self.time, *self.keys)
        return sum(array.nbytes for array in arrays if array is not None)

    def take(self, indices: Ints) -> Block:
        arrays = {name: getattr(self, name) for name in ("y", *OPTIONAL_FIELDS)}
        return replace(
            self,
            columns=self.columns.take(indices),
            keys=tuple(keys[indices] for keys in self.keys),
            **{name: values[indices] for name, values in arrays.items() if values is not None},
        )


OPTIONAL_FIELDS = ("weight", "offset", "frequency", "time")


@dataclass(frozen=True)
class BlockEncoder:
    """Pipeline stage that encodes a `ModelFrame` as a `Block`."""

    layout: Layout

    def __call__(self, frame: ModelFrame) -> Block:
        levels = {
            index: factor.lookup_levels(frame.variables[index].levels)
            for index, factor in enumerate(self.layout.design.variables)
            if isinstance(factor, Factor)
        }
        columns = self.layout.encode_columns(frame.variables, levels, len(frame))
        return Block(
            frame.y, frame.weight, frame.offset, columns, frame.frequency, frame.keys, frame.time
        )
