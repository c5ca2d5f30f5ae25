# Small matrices and a narrow MLP.
size: [256, 1024]
hidden: 512x512x512
steps: 200
seconds: 0.15
