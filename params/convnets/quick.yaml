# A first look: three small models.
models: [alexnet, mobilenet_v3_small, resnet18]
batch: [1, 4]
