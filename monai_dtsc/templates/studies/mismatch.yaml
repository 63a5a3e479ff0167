# NoTeacher, Table S6, on dermoscopy: NV and MEL are rare among the labelled cases and common among the unlabelled.
bundle: isic
metric: auprc
keys:
  classes: {AK: null, DF: null, VASC: null, SCC: null}
  mismatch: DM-3311
  mismatch_classes: [NV, MEL, BKL, BCC]
  balance: false
  unlabeled_batch: 16
variants:
  NoT: {method: noteacher}
  NoT-GA: {method: noteacher_ga, method_args: {prevalence: [1, 1, 3, 3]}}  # of BCC, BKL, MEL and NV
