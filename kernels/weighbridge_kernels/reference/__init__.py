"""Plain NumPy statements of what each kernel computes. The tests hold the kernels to them."""
