# clip-distill train-teacher --data flickr8k/train.csv --val flickr8k/val.csv --minutes 20 --out runs/teacher
# train-teacher always starts from this recipe; a user's recipe overrides its keys.
# Hardware: one core of an AMD EPYC (Zen 5).
# Result: not measured with this version.
architecture: small-resnet
loss: {contrastive: 1, cosine: 0, bank: 0, kl: 0}
augment: {crop: 0.5, jitter: 0.2}
train:
  phases: {joint: 1}
  batch_size: 128
  rate_batch: 128
  image_rate: 1.0e-3
  text_rate: 1.0e-3
  joint_rate: 1
  weight_decay: 0.2
