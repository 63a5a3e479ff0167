task: Dermoscopy classification
modality: dermoscopy
network:
  channels: 3
  dims: 2
  classes: [AKIEC, BCC, BKL, DF, MEL, NV, VASC]
keys:
  demo: skin
perturb:
  RandBatchAffine: {degrees: 180, zoom: 0.15, shift: 0.06, flip_axes: [1], padding_mode: reflection}
  RandBatchGamma: {log_gamma: 0.2}
  RandBatchContrast: {contrast: 0.15, brightness: 0.2, color: 0.1}
data: |
  It suits any dermoscopy pictures. It also reads the tables of ISIC 2019 and HAM10000 (Tschandl, Rosendahl and Kittler,
  Scientific Data 2018; CC BY-NC 4.0) as they are published: pass `ISIC_2019_Training_GroundTruth.csv` or
  `HAM10000_metadata.csv` as `--labels`. Those sets name lesions and not patients, so the split keeps a lesion on one side.

  Views are turned by any angle and mirrored, with changes of zoom, gamma, contrast and colour.
