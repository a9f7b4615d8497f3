"""The Triton kernels.

A row must get the same bits whatever the other rows of its pass, so they all keep these rules:

- No tile's shape depends on the number of rows, and no sum uses atomics.
- No stride depends on it either. Triton compiles anew for an integer that is 1 or a multiple of 16, and might
  then share a sum among its threads in another way. So a count of rows is never specialised on.
- What differs from pass to pass is read from the plan, since a CUDA graph fixes every argument.

An input in planes is a tuple of its address, its rows' stride and its planes' stride. Its value is the sum of
the planes, in order. A matrix that is split along its inputs leaves one plane for each part.
"""
