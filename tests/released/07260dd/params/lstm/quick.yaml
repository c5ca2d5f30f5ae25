# A first look: two batches at two widths.
batch: [8, 32]
hidden: [128, 512]
seconds: 0.25
