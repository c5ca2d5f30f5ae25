# A first look: a small model, small images, and no compiling.
model: mobilenet_v3_small
input_shape: 3x128x128
batch: [1, 4]
changes: [channels_last, bfloat16, threads, allocator]
trial_rounds: 4
seconds: 0.2
