# The grid of jcjohnson/cnn-benchmarks. The cudnn axis applies only with `-p device cuda`.
models: [alexnet, googlenet, vgg16, vgg19, resnet18, resnet34, resnet50, resnet101, resnet152, resnet200]
batch: 16
size: 224
cudnn: [true, false]
