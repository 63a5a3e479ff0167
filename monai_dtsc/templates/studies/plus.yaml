# DT-SC plus without each of its ingredients.
bundle: isic
label_fractions: [0.1]
methods: [dtsc_plus]
variants:
  no colleagues: {method: dtsc_plus, method_args: {colleagues: 0}}
  no AL-c or RL-c: {method: dtsc_plus, method_args: {lambda_a: 0, lambda_r: 0}}
  no opinion: {method: dtsc_plus, method_args: {colleagues: 0, weight: 0}}
