# The values under 3d apply to volumes. A bundle's key "presets" changes any of these, or adds a preset.
screen:
  backbone: resnet18
  image_size: 96
  max_steps: 300
  unlabeled_batch: 32
  learning_rate: 0.003
  validations: 4
  3d: {image_size: [64, 64, 16], max_steps: 120, labeled_batch: 8, unlabeled_batch: 8, learning_rate: 0.001}
quick:
  backbone: convnext_tiny.fb_in22k
  freeze: 2 stages
  image_size: 96
  max_steps: 300
  unlabeled_batch: 32
  learning_rate: 0.0002
  balance: 0.5
  start_at_prevalence: true
  validations: 3
best:
  backbone: convnext_tiny.fb_in22k
  image_size: 224
  max_steps: 4000
  learning_rate: 0.00015
  balance: 0.5
  start_at_prevalence: true
  validations: 20
  3d:
    backbone: resnet18
    image_size: [128, 128, 32]
    max_steps: 2000
    labeled_batch: 8
    unlabeled_batch: 16
    learning_rate: 0.0005
paper:
  backbone: densenet121.tv_in1k
  image_size: 224
  max_epochs: 100
  learning_rate: 0.0001
  limit_rate: false
  weight_decay: 0
  cosine: false
  balance: false
  cross_fit: false
  3d: {image_size: 96, volumes: inflate}
