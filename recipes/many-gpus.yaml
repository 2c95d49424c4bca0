# accelerate launch --config_file recipes/launch/many-gpus.yaml -m clip_distill run many-gpus --data DATA --out RUN
# For a million images or more.
# Hardware: eight GPUs, on one node or several.
# Result: not run.
minutes: 120
loss: {bank_size: 16384}
train:
  batch_size: 2048
  rate_batch: 1024
  frozen_stages: 0
  compile: true
  pixel_memory: 64
  checkpoint_seconds: 300
