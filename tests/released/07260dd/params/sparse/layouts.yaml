# Which kernels exist for which combination of layouts, and how each fares.
kernels: [add, elt_mul, matmul, matvec]
size: 512
sparsity: 0.99
layouts: [csr, coo, csc, bsr]
operands: each
backends: [torch, scipy]
seconds: 0.05
