# The two sweeps of pytorch/benchmark (2018): sizes at length 25, and lengths at one size.
batch: [16, 32, 64, 128]
length: 25
hidden: [512, 1024, 2048, 4096]
extra_shapes: [64x15x500x500, 64x20x500x500, 64x25x500x500, 64x30x500x500,
               64x35x500x500, 64x40x500x500, 64x45x500x500, 64x50x500x500]
