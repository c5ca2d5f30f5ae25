# A first look: a small model, small images, and no compiling.
model: mobilenet_v3_small
input_shape: 3x128x128
batch: [1, 4]
changes: [onnxruntime, channels_last, bfloat16, allocator]
trial_rounds: 4
seconds: 0.2
