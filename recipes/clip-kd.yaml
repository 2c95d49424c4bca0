# clip-distill run clip-kd --data flickr8k/train.csv --val flickr8k/val.csv --out runs/clip-kd
# CLIP-KD's terms (Yang et al., CVPR 2024), with both towers trained together. The paper also starts from random
# weights and runs the teacher on each augmented view: add --pretrained false --train.online-teacher.
# Hardware: a CPU or a GPU.
# Result: not run, except in a test on tiny models.
minutes: 20
loss:
  contrastive: 1
  cosine: 5.2  # feature distillation: 2000 x the mean squared error of L2-normalized 768-dimensional embeddings
  kl: 2  # relational distillation, which sums the two directions that this term averages
  interactive: 1
  bank: 0
  sharpness: 1
augment: {features: 0}
train:
  phases: {joint: 1}
  joint_rate: 1
  ridge: false
  calibrate: false
