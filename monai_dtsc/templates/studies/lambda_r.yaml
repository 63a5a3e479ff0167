# DT-SC, Fig. 6a: the weight of RL-c.
bundle: pneumonia
methods: [dtsc]
label_fractions: [0.2]
sweep:
  method_args#lambda_r: [0, 0.5, 1, 1.5]
