"""What the compiler must know about the machine that it plans for."""

from dataclasses import dataclass

from ofx.core.ir.dtypes import DType


@dataclass(frozen=True)
class Target:
    """A backend's description of one kind of device."""

    # Everything that the generated code depends on (architecture, compiler version), for the compile cache.
    name: str
    # The dtypes that a `Product` step may have. Other products are widened, or become kernels.
    product_dtypes: frozenset[DType]
    # Rows that a kernel needs to fill the device. A long reduction with fewer is done in two stages.
    busy_rows: int
    # The longest row for which that is not worth a second kernel.
    short_row: int
    # The most shares that a kernel with a `Total` is given, and the most columns that it may have.
    max_shares: int
    max_total_columns: int
    # The arithmetic, in additions per element, that costs as much as storing an element and reading it back.
    recompute_budget: int
    # Whether to store a transposed array that overlapping windows read, as those of a channels-first convolution do.
    transposes_before_windows: bool = False
    # For eager operations: keep sizes out of a kernel's structure, so that one binary can serve many shapes.
    any_size: bool = False
    # Where reading a loop's flag means waiting for the device: the iterations to run, predicated, for each read.
    while_chunk: int = 1
    # Whether collectives run beside the steps that follow them, until an `Await`.
    overlaps_collectives: bool = False
    # Whether updates that meet in a scatter must be combined in a fixed order, which atomic instructions lack.
    orders_scatters: bool = False
    # The library is several times slower on matrices whose lines are not multiples of this many bytes.
    product_alignment: int = 1
    # The dtypes that generated kernels can multiply on matrix cores, and the bytes of operands and sums that fit in
    # registers for each line of a tile.
    tile_dtypes: tuple[DType, ...] = ()
    tile_line_bytes: int = 0

    @property
    def key(self) -> str:
        """The target as text that is the same in every process."""
        return repr({**vars(self), "product_dtypes": sorted(dtype.name for dtype in self.product_dtypes)})
