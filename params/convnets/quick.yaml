# A first look: two small models, on small images.
models: [mobilenet_v3_small, resnet18]
size: 128
batch: [1, 4]
seconds: 0.15
