task: Chest X-ray findings
modality: X-ray
network:
  channels: 1
  dims: 2
  classes: [Atelectasis, Cardiomegaly, Consolidation, Edema, Effusion, Emphysema, Fibrosis, Hernia, Infiltration, Mass,
    Nodule, Pleural_Thickening, Pneumonia, Pneumothorax]
keys:
  demo: chest
quick: &tuned
  method_defaults: {mean_teacher: {decay: 0.95, weight: 14}}
screen: *tuned
best: *tuned
paper:
  patience: 15
  plateau: 5
  method_defaults: {mean_teacher: {decay: 0.91, weight: 196}, vat: {epsilon: 2}}
perturb:
  RandBatchAffine: {degrees: 10, zoom: 0.15, shift: 0.06}
  RandBatchGamma: {log_gamma: 0.3}
  RandBatchContrast: {contrast: 0.15, brightness: 0.15}
  RandBatchNoise: {std: 0.08}
data: |
  It reads ChestX-ray14 (Wang et al., CVPR 2017; NIH Clinical Center) as it is published: `Data_Entry_2017.csv` beside
  the image folders, with findings joined by `|`. The split is by patient, 70 / 10 / 20 for the whole set, and PA and AP
  views are pooled.

  `preset paper` holds Table S2 of the NoTeacher supplement for 1 to 5% labels. For 10 to 20% the table has `patience` 7,
  `plateau` 3 and a Mean Teacher decay of 0.95; for more, 3, 1 and 0.99. The supplement gives no learning rate, batch
  size, image size or perturbations: those are ours.

  The other presets give Mean Teacher a weight of 14. In a short run the table's 196 holds the student near its untrained
  teacher, and it never fits its labels.
