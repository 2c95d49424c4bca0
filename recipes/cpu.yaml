# clip-distill run cpu --data flickr8k/train.csv --val flickr8k/val.csv --out runs/cpu
# The defaults on a CPU, with a fixed time budget.
# Hardware: two cores of an AMD EPYC (Zen 5), and 6 GB.
# Result: not measured with this version.
minutes: 40
train:
  batch_size: 64
  frozen_stages: 0.5
