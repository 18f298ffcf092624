# Can an attacker make a digit read as a 3? Reaching any other wrong class does not count.
model:
  factory: ../sample_models/nets.py:small_cnn
  weights: ../sample_models/robust.safetensors
data:
  path: ../sample_models/digits.npz
preprocessing:
  - normalize: {mean: [0.1307], std: [0.3081]}
threat:
  norm: linf
  epsilon: 0.15
  goal: targeted
  target: 3  # or least_likely, random or from_data. Real 3s are not_applicable
