"""Equal nodes are one object, and the table of them does not grow for ever."""

import weakref

from ofx.core.ir.index import Axis


def test_a_node_stays_itself_while_dead_ones_are_swept_away():
    kept = Axis("kept", 7).as_index() * 3
    dropped = Axis("dropped", 7)
    watched = weakref.ref(dropped)
    dropped = dropped.as_index()
    del dropped
    for extent in range(2, 10**6):
        Axis("passing", extent)
        if watched() is None:
            break
    assert watched() is None
    assert Axis("kept", 7).as_index() * 3 is kept
