"""What the compiler must know about the machine that it plans for."""

from dataclasses import dataclass

from ofx.core.ir import dtypes
from ofx.core.ir.dtypes import DType
from ofx.kernel.tiling import MatrixInstruction


@dataclass(frozen=True, eq=False)
class Machine:
    """The facts of a card that the cost model works from. There is one object for each kind of card."""

    processors: int
    wavefront: int
    # Cycles a second, and the bytes a second of a copy, read plus written.
    clock: float
    bandwidth: float
    # The seconds from the end of one replayed launch to the end of an empty one after it.
    launch: float
    # The most shared memory that a block may have.
    shared_bytes: int
    # The quickest first. Every dtype of a product has one that does not round.
    instructions: tuple[MatrixInstruction, ...]
    # How much quicker than those instructions the vendor's library can be, with others that only it uses.
    library_lead: float
    # For products that are staged through shared memory: the dtypes and their rates, the registers that a lane may
    # fill with sums, and whether copies go on while it computes.
    staged_rates: tuple[tuple[DType, int], ...] = ()
    staged_sums: int = 0
    copies_ahead: bool = False
    # Whether teams of wavefronts multiply straight from shared memory, which a copy engine can fill, as on Hopper.
    # For float32 they transpose a right operand that does not run along the depth.
    is_asynchronous: bool = False
    # Whether one atomic instruction adds a vector of float32.
    vector_atomics: bool = False

    def instruction(self, dtype: DType, exact: bool) -> MatrixInstruction:
        return next(each for each in self.instructions if each.dtype == dtype and not (exact and each.rounds))

    def library_rate(self, dtype: DType, exact: bool) -> float:
        """Multiply-adds for each processor and cycle."""
        instruction = self.instruction(dtype, exact)
        return instruction.rate * (1.3 if instruction.family == "scalar" else self.library_lead)


@dataclass(frozen=True)
class Target:
    """A backend's description of one kind of device."""

    # Everything that the generated code depends on (architecture, compiler version), for the compile cache.
    name: str
    # The dtypes that the library multiplies, in a `Product` step.
    product_dtypes: frozenset[DType]
    # Rows that a kernel needs to fill the device. A long reduction with fewer is done in two stages.
    busy_rows: int
    # The longest row for which that is not worth a second kernel.
    short_row: int
    # The most splits that a kernel with a `Total` is given, and the most columns that it may have.
    max_splits: int
    max_total_columns: int
    # The arithmetic, in additions per element, that costs as much as storing an element and reading it back.
    recompute_budget: int
    # Those of one byte that it multiplies too, if both operands run along the depth and are aligned.
    byte_product_dtypes: tuple[DType, ...] = ()
    # The dtypes of operands and result, by name, that are not worth sending to the library after all.
    library_lacks: tuple[tuple[str, str], ...] = ()
    # Whether to store a transposed array that overlapping windows read, as those of a channels-first convolution do.
    transposes_before_windows: bool = False
    # For eager operations: keep sizes out of a kernel's structure, so that one binary can serve many shapes.
    any_size: bool = False
    # Whether collectives run beside the steps that follow them, until an `Await`.
    overlaps_collectives: bool = False
    # Whether launches that share no memory may run side by side.
    overlaps_launches: bool = False
    # Whether updates that meet in a scatter must be combined in a fixed order, which atomic instructions lack.
    orders_scatters: bool = False
    # Whether it has the kernels of `ofx.compiler.algorithms`.
    has_algorithms: bool = False
    # The library is several times slower on matrices whose lines are not multiples of this many bytes.
    product_alignment: int = 1
    # The dtypes that generated kernels can multiply on matrix cores, and the bytes of operands and sums that fit in
    # registers for each line of a tile.
    tile_dtypes: tuple[DType, ...] = ()
    tile_line_bytes: int = 0
    # On a card, a chain of products that would make an array of the first size runs in chunks of about the second.
    # A CPU would take twice the time to save the first, and its threads have the third in their caches.
    largest_intermediate: int = 2**30
    chunk_bytes: int = 2**27
    cache_bytes: int = 0
    # A CPU has no `machine`, but generates products too: the bytes of its vectors, and the most rows of a thin product.
    vector_bytes: int = 0
    thin_rows: int = 0
    # And how many threads it has, with the bytes of tiles that each may keep.
    threads: int = 1
    tile_bytes: int = 0
    # A target that generates products and block programs has these facts.
    machine: Machine | None = None
    # Whether the target is one block of that machine, whose arena is shared memory and whose launches are stages.
    is_block: bool = False

    def has_library_for(self, operands: DType, result: DType) -> bool:
        if (operands.name, result.name) in self.library_lacks:
            return False
        return operands in self.product_dtypes and result in (operands, dtypes.accumulator(operands))

    def generates_products_of(self, dtype: DType) -> bool:
        return self.machine is not None and any(each.dtype == dtype for each in self.machine.instructions)

    @property
    def key(self) -> str:
        """The target as text that is the same in every process."""
        return repr({**vars(self), "product_dtypes": sorted(dtype.name for dtype in self.product_dtypes)})
