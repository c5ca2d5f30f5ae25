# The grid of pytorch/benchmark (2018): 384 cases.
axes: [all, 0, 1, 2]
elements: [1000000, 10000000]
layouts: [contiguous, transposed, strided, strided_transposed]
dtypes: [float32, float64]
seconds: 0.05
