"""Running one program across a mesh of devices. docs/parallelism.md teaches it."""

from ofx.core.sharding.layout import Broadcast, Partial, Split, sbp

__all__ = ["Broadcast", "Partial", "Split", "sbp"]
