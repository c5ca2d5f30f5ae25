# A first look: a small model, small images, no training and no compiling.
model: mobilenet_v3_small
input_shape: 3x128x128
batch: [1, 4]
modes: inference
changes: [onnxruntime, channels_last, bfloat16, allocator]
trial_rounds: 4
seconds: 0.2
