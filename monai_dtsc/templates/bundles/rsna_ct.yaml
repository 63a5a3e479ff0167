task: Haemorrhage findings in head CT slices
modality: CT
network:
  channels: 1
  dims: 2
  classes: [epidural, intraparenchymal, intraventricular, subarachnoid, subdural]
keys:
  spatial_dims: 2
  window: [0, 180]
paper:
  patience: 15
  plateau: 5
  method_defaults: {mean_teacher: {decay: 0.93, weight: 100}, vat: {epsilon: 2}}
perturb:
  RandBatchAffine: {degrees: 15, zoom: 0.1, shift: 0.06, flip_axes: [1]}
  RandBatchNoise: {std: 0.05}
data: |
  It reads the RSNA Intracranial Hemorrhage Detection download as it is published: `stage_2_train.csv`, with a row for
  each slice and finding, beside folders of DICOM slices. Each slice is a case, and the split follows the headers'
  PatientID. Slices that the table does not list are unlabelled. **It has been tested only on generated files in that
  layout**, and has no demonstration data.

  `preset paper` holds Table S2 of the NoTeacher supplement for 0.25 to 0.5% labels. For 1 to 2.5% the table has
  `patience` 7 and `plateau` 3; for more, 3 and 1. The supplement gives no learning rate, batch size, image size, window
  or perturbations: those are ours.
