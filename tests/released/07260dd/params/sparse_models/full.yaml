# MPACT's models at its own sizes.
sparsity: [0, 0.5, 0.9, 0.99]
size: [128, 512, 1024]
lif_shapes: [64x3x32x32, 32x3x64x64, 16x3x224x224]
resnet_shapes: [1x3x16x16, 8x3x32x32]
resnet_sparsity: [0.5, 0.9]
backends: [torch, scipy, compile, mpact]
