# DT-SC plus beside the baseline with as many steps, and with as much time in preset quick.
methods: [dtsc_plus]
variants:
  same time: {method: supervised, max_steps: 1100, validations: 6}
