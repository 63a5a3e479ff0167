# DT-SC, Fig. 5: with and without the predictor.
bundle: pneumonia
methods: [dtsc]
label_fractions: [0.2]
sweep:
  method_args#predictor: [false, true]
