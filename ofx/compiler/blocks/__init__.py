"""Running a part of a program inside one kernel, each block on its own piece of the arrays, in shared memory.

`dimensions` finds where the arrays can be cut, and `pieces` writes the program of one piece. That is compiled as any
other, for a target that is one block, and `assembly` turns its plan into a `BlockProgram`.
"""
