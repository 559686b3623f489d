"""What each kind of hardware needs: kernels, a weight layout and a toolchain.

The compiler hands a target the operations of `ops.py` through `interface.py`. `catalog.py` names the targets without
importing TVM, and `registry.py` holds the objects that build them.
"""
