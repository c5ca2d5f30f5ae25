# A first look: small images, and no compiling.
model: resnet18
input_shape: 3x128x128
batch: [1, 4]
changes: [channels_last, bfloat16, threads, allocator]
trial_rounds: 4
seconds: 0.2
