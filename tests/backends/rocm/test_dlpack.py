"""DLPack on the emulated card, whose streams are lazy: a missing wait reads stale memory."""


def share():
    import numpy as np

    import ofx
    import ofx.numpy as jnp
    from ofx.numpy import interop

    device = ofx.devices()[0]
    context = device.backend.context(device)

    # Another library reads on its own stream.
    x, stream, seen = jnp.arange(6.0) + 1, context.driver.create_stream(), np.zeros(6, np.float32)
    assert x.__dlpack_device__() == (10, 0)
    described = interop._consumed(x.__dlpack__(stream=int(stream), max_version=(1, 0)))
    context.driver.copy_to_host(seen.ctypes.data, described.ctypes.data, seen.nbytes, stream)
    while not context.driver.is_idle(stream):
        pass
    assert seen.tolist() == [1, 2, 3, 4, 5, 6]

    class Foreign:
        def __init__(self, view):
            self.view = view

        def __dlpack_device__(self):
            return 10, 0

        def __dlpack__(self, stream, max_version):
            return self.view.__dlpack__(max_version=max_version)

    for pick in (lambda z: z[1:], lambda z: z[::-2], lambda z: z.reshape(2, 3).T):
        assert (jnp.from_dlpack(Foreign(pick(described))) * 1).tolist() == pick(seen).tolist()
    assert not context.borrowed

    # A special function's loop runs as an eager kernel.
    np.testing.assert_allclose(ofx.lax.igamma(1.0, x), 1 - np.exp(-seen), rtol=1e-6)


def test_memory_is_shared_in_order(emulate):
    emulate(share)


def test_protocols(emulate):
    emulate(["-m", "pytest", "-q", "tests/numpy/test_protocols.py", "-k", "not torch"])
