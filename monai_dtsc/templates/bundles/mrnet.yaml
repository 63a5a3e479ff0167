task: Knee MRI findings
modality: MRI
network:
  channels: 1
  dims: 3
  classes: [abnormal, acl, meniscus]
keys:
  include: sagittal
  keep_slices: true
  val_as_test: true
  val_size: 0.2
screen:
  3d: {image_size: [64, 64, 48], max_steps: 100, labeled_batch: 4, unlabeled_batch: 4, learning_rate: 0.003}
best:
  3d: {image_size: [160, 160, 64], labeled_batch: 4, unlabeled_batch: 4}
paper:
  patience: 11
  plateau: 5
  method_defaults: {mean_teacher: {decay: 0.97, weight: 10}, vat: {epsilon: 3}, noteacher: {label_variance: 0.0078125}}
  3d: {backbone: resnet18, image_size: [224, 224, 64], volumes: slices, labeled_batch: 2, unlabeled_batch: 2}
compose: monai_dtsc.transforms.SliceWise
perturb:
  RandBatchAffine: {degrees: 20, zoom: 0.1, shift: 0.08}
  RandBatchGamma: {log_gamma: 0.2}
  RandBatchNoise: {std: 0.08}
data: |
  It reads Stanford's MRNet download (Bien et al., PLOS Medicine 2018) as it is published: `train/` and `valid/` with a
  folder for each plane, and six tables without a header. The published validation exams are the test split, and a fifth
  of the training exams is validation. The tables name exams and not patients, so the split keeps an exam on one side.
  **It has been tested only on generated files in that layout**, and has no demonstration data.

  A 2D network runs over a scan's slices, and a maximum is taken over them. It uses the sagittal plane; choose another
  with `--include axial`, or take all of your own folder with `--include "*"`.

  `preset paper` holds Table S2 of the NoTeacher supplement for 1 to 10% labels. For 15 to 25% the table has `patience`
  8, `plateau` 4 and a `label_variance` of 1/64; for more, 5, 3, 1/64 and a Mean Teacher decay of 0.99. The plane,
  backbone, learning rate, batch size, image size and perturbations are ours.
