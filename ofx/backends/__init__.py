"""One package per kind of device. `ofx.core.runtime.devices` finds them by name. Nothing here is public."""

__all__: list[str] = []
