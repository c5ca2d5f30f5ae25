# MPACT's kernels at its own sizes, and at sizes where sparsity begins to pay.
kernels: [nop, add, elt_mul, matmul, matvec, sddmm]
size: [32, 64, 128, 4096]
sparsity: [0, 0.5, 0.9, 0.99, 0.999]
max_nonzeros: 2000000
operands: all
backends: [torch, scipy, compile, mpact]
width: 128
seconds: 0.05
