"""Triton kernels that give the CPU kernels' bytes. Importing this loads neither torch nor Triton.

`floats`, `fp8`, `fp4`, `swizzle` and `errors` mirror the CPU's modules, on contiguous torch tensors
of one device. `host` puts them behind the CPU's own functions, and `activations` has no CPU twin.
"""
