"""Takes a value of the trace and a symbolic index. Gives that element, as an expression or as a strided view.

`ExprBuilder` gives expressions of the match stage, and `Lowering` turns them into those of a spec.
"""
