# A table: 13 chemical measurements of wines, and the cultivar that each came from.
# How far must a lab report be off before the model names another cultivar?
model:
  factory: ../sample_models/nets.py:small_mlp
  args: {features: 13, classes: 3}
  weights: ../sample_models/wine.safetensors
data:
  path: ../sample_models/wine.csv  # every column but `label` is a feature, in the model's order
  range:                           # the legal values of each feature
    alcohol: [10, 16]
    alkalinity: [10, 32]
    magnesium: [60, 170]
    nonflavanoids: [0, 1]
    colour: [1, 14]
    hue: [0.4, 1.8]
    proline: [250, 1700]
    others: [0, 6]
  frozen: [alcohol, colour]        # the attacker cannot change these
  whole: [magnesium, proline]      # these stay whole numbers
preprocessing: []                  # this model takes the table's own units
threat:
  norm: l2
  epsilon: [0.25, 0.5, 1]          # in those units too; under 1, no whole feature can move
