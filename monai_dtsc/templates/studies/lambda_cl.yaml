# DT-SC, Fig. 6c: the weight of the contrastive loss.
bundle: pneumonia
methods: [dtsc]
label_fractions: [0.2]
sweep:
  method_args#lambda_cl: [0, 0.05, 0.1, 0.15]
