# DT-SC, Table II: the methods that it is compared with, and the others that we have.
bundle: pneumonia
label_fractions: [0.2]
all_labels: true
methods: [
  dtsc, pseudo_label, mixmatch, fixmatch, comatch, simple, mean_teacher, src_mt, crckd, sscl, acpl, rac_mt, unimatch,
  augseg, semicvt, esl, freematch, vat, co_training, noteacher,
]
