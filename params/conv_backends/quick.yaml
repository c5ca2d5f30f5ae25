# A first look: small images, and no torch.compile.
models: resnet18
size: 128
batch: 1
backends: eager
seconds: 0.25
