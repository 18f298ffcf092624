# Robust accuracy against epsilon: one audit for each value, sharing their work.
model:
  factory: ../sample_models/nets.py:small_cnn
  weights: ../sample_models/robust.safetensors
data:
  path: ../sample_models/digits.npz
preprocessing:
  - normalize: {mean: [0.1307], std: [0.3081]}
threat:
  norm: linf
  epsilon: [0.05, 0.1, 0.15, 0.2, 0.25]
