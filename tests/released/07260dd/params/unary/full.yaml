# The grid of pytorch/benchmark (2018): 1,472 cases. The largest holds 3 GB.
functions: all
elements: [10, 1000, 1000000, 10000000]
layouts: [contiguous, transposed, strided, strided_transposed]
dtypes: [float32, float64]
seconds: 0.04
