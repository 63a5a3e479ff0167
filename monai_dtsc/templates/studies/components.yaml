# DT-SC, Table V: what each half of the method adds.
bundle: pneumonia
label_fractions: [0.2]
all_labels: true
variants:
  pure Mean Teacher: {method_args: {scatter_fraction: 0, lambda_r: 0}}
  SCMT: {method_args: {scatter_fraction: 0}}
  DT-SC: {}
