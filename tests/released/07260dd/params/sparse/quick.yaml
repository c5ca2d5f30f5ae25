# A first look: two kernels at one size.
kernels: [matmul, matvec]
size: 512
sparsity: [0.5, 0.9, 0.99]
