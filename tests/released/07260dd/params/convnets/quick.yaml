# A first look: two small models.
models: [mobilenet_v3_small, resnet18]
batch: [1, 4]
seconds: 0.15
