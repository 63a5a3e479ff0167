task: Brain MRI classification
modality: MRI
network:
  channels: 1
  dims: 3
  classes: [non-demented, very mild, mild, moderate]
keys:
  demo: brain
perturb:
  RandBatchAffine: {degrees: 7, zoom: 0.07, shift: 0.04}
  RandBatchBiasField: {strength: 0.15}
  RandBatchGamma: {log_gamma: 0.2}
  RandBatchNoise: {std: 0.08}
data: |
  It takes volumes or 2D slices, and tells which from the files. Patients come from a table, from DICOM headers, or from
  BIDS, ADNI and OASIS names.

  The DT-SC paper's 6,400 slices (S. Dubey, Kaggle, ODbL) come from 200 subjects, and the download's split has every
  subject on both sides. It is refused: add `--resplit true` for a split by subject, or `--allow_leaks true` to repeat
  the paper with every output marked as leaky. The paper used slices; the volume size in `preset paper` is ours.

  Views are small affine changes, a bias field, gamma and noise.
