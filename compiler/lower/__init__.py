"""Lower an ONNX graph to one Relax function over a ragged batch of tokens.

`program.py` has the order: `rules.py` turns each node into an operation, the passes of `fuse.py` merge them, and
`emit.py` writes the result as Relax over one target's kernels.
"""
