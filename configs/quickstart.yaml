# An adversarially trained digit classifier, on 1,000 MNIST digits that it has not seen.
# Paths are relative to this file.
model:
  factory: ../sample_models/nets.py:small_cnn   # a function or class that returns an nn.Module
  weights: ../sample_models/robust.safetensors  # try plain.safetensors, which fails the gate
data:
  path: ../sample_models/digits.npz             # arrays x and y; 8-bit images are scaled to [0, 1]
preprocessing:                                  # what deployment does to an input before the model
  - normalize: {mean: [0.1307], std: [0.3081]}
threat:
  norm: linf
  epsilon: 0.1                                  # in raw units, before preprocessing
gate:                                           # a missed rule makes the exit code 1
  min_clean_accuracy: 0.95
  min_robust_accuracy: 0.8
