# The grid of pytorch/benchmark (2018): batch 1 and each model's own. It fits in 24 GiB.
models: [alexnet, vgg11, inception_v3, resnet50, squeezenet1_0, densenet121, mobilenet_v2]
batch: [1, own]
timeout: 1800
