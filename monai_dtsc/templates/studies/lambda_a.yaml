# DT-SC, Fig. 6b: the weight of AL-c.
bundle: pneumonia
methods: [dtsc]
label_fractions: [0.2]
sweep:
  method_args#lambda_a: [0, 0.5, 1, 1.5]
