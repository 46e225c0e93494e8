"""Native kernels: NumPy arrays in, NumPy arrays out, on one thread with the GIL released."""
