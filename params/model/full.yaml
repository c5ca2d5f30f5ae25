# Every change, and enough calls for the tails.
model: resnet18
batch: [1, 8, 32]
trial_rounds: 10
seconds: 6
