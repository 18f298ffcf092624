# An adversarially trained digit classifier, on 1,000 MNIST digits that it has not seen.
# Paths are relative to this file.
model:
  # A function or class that returns an nn.Module.
  factory: ../sample_models/nets.py:small_cnn
  # Try plain.safetensors too: it was trained normally, and fails the gate.
  weights: ../sample_models/robust.safetensors
data:
  # Arrays x and y. 8-bit images are scaled to [0, 1].
  path: ../sample_models/digits.npz
# What deployment does to an input before the model sees it.
preprocessing:
  - normalize: {mean: [0.1307], std: [0.3081]}
threat:
  norm: linf
  epsilon: 0.1  # in raw units, before preprocessing
# A missed rule makes the exit code 1.
gate:
  min_clean_accuracy: 0.95
  min_robust_accuracy: 0.8
