# A first look: each model at one size.
size: 512
sparsity: [0.5, 0.99]
