# A first look, with no download: a small model with random weights, and no compiling.
prompt_length: [16, 128]
batch: [1, 4]
new_tokens: 8
changes: [eager_attention, no_cache, static_cache, bfloat16]
seconds: 0.25
