# A real model, and every change. It downloads 270 MB.
model: HuggingFaceTB/SmolLM2-135M-Instruct
prompt_length: [32, 128, 512]
batch: [1, 4]
new_tokens: 16
rounds: 5
