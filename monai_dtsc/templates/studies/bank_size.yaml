# DT-SC, Table VIII: the size of the memory bank.
bundle: pneumonia
methods: [dtsc]
label_fractions: [0.2]
sweep:
  method_args#bank_size: [2048, 4096, 8192, 16384]
