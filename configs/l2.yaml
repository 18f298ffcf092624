# Bounds the Euclidean length of the whole change, instead of the change to each pixel.
model:
  factory: ../sample_models/nets.py:small_cnn
  weights: ../sample_models/robust.safetensors
data:
  path: ../sample_models/digits.npz
preprocessing:
  - normalize: {mean: [0.1307], std: [0.3081]}
threat:
  norm: l2
  epsilon: 1.5
