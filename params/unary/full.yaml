# The grid of pytorch/benchmark (2018): 1,472 cases. Needs about 8 GiB.
functions: all
elements: [10, 1000, 1000000, 10000000]
layouts: [contiguous, transposed, strided, strided_transposed]
dtypes: [float32, float64]
seconds: 0.04
