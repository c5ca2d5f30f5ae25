# The original sizes.
size: [256, 512, 1024, 2048, 4096, 8192]
hidden: 4096x4096x4096
steps: 400
seconds: 1
