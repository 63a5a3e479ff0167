task: Chest X-ray classification
modality: X-ray
network:
  channels: 1
  dims: 2
  classes: [bacteria, NORMAL, virus]
keys:
  demo: chest
  label_pattern: 'person\d+_(bacteria|virus)_|(NORMAL)/(?:NORMAL2-)?IM-'
  min_val_cases: 17
paper: {backbone: cvt13, image_size: 256}
perturb:
  RandBatchAffine: {degrees: 10, zoom: 0.15, shift: 0.06}
  RandBatchGamma: {log_gamma: 0.3}
  RandBatchContrast: {contrast: 0.15, brightness: 0.15}
  RandBatchNoise: {std: 0.08}
data: |
  It suits any frontal chest X-rays. It also reads the download of Kermany, Zhang and Goldbaum (Cell 2018, CC BY 4.0)
  as it is: the classes normal, bacteria and virus, and the patients, come from the file names. The download's 16
  validation images join training.

  The paper states a split of 5,233 / 200 / 423, but most of its accuracies are multiples of 1/624. We infer that it
  scored the official 624 test images, and do the same.

  Views are small turns, zooms and shifts, with changes of gamma, contrast and noise. A chest is never flipped.
