# The grid of NNlib.jl's pull request 540, under every backend. Takes hours on a small CPU.
models: [resnet18, wide_resnet50_2, densenet121, efficientnet_b0, efficientnet_v2_s,
         mobilenet_v3_small, convnext_tiny]
batch: [1, 32]
backends: all
