# A first look, without compiling.
model: resnet18
batch: [1, 4]
changes: [channels_last, bfloat16, threads, allocator]
trial_rounds: 5
seconds: 0.3
