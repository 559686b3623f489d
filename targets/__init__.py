"""What each kind of hardware needs: kernels, a weight layout and a toolchain."""
