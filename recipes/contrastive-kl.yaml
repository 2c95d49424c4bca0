# clip-distill run contrastive-kl --data flickr8k/train.csv --val flickr8k/val.csv --out runs/contrastive-kl
# InfoNCE, and KL divergence to the teacher's in-batch similarities, as in open_clip's distillation. No term aligns
# this student with the teacher's embedding space, so its towers work only with each other.
# Hardware: a CPU or a GPU.
# Result: not run, except in a test on tiny models.
minutes: 20
loss: {contrastive: 1, kl: 1, cosine: 0, bank: 0, sharpness: 1}
augment: {features: 0}
train:
  phases: {joint: 1}
  joint_rate: 1
  ridge: false
