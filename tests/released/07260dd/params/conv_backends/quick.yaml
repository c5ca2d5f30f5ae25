# A first look, without torch.compile.
models: resnet18
batch: 1
backends: eager
seconds: 0.25
