# accelerate launch --config_file recipes/launch/one-gpu.yaml -m clip_distill run one-gpu --data DATA --out RUN
# For tens of thousands of images. A GPU is fast enough for an online teacher and an unfrozen backbone.
# Hardware: one GPU.
# Result: not run.
minutes: 20
augment: {crop: 0.5}
train:
  batch_size: 256
  frozen_stages: 0
  online_teacher: true
  pixel_memory: 8
