# DT-SC, Fig. 6d: the size of the reference sample pool.
bundle: pneumonia
methods: [dtsc]
label_fractions: [0.2]
sweep:
  method_args#pool_size: [64, 256, 512, 1024]
