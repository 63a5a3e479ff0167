# DT-SC, Table VII: from 5 to 20% of the labels.
bundle: pneumonia
methods: [dtsc]
label_fractions: [0.05, 0.1, 0.15, 0.2]
all_labels: true
