# NoTeacher, Table S3: its baselines on ChestX-ray14, and DT-SC.
bundle: chestxray14
label_fractions: [0.2]
methods: [pseudo_label, vat, mean_teacher, noteacher, dtsc]
