# Audits every checkpoint of a training run on the same samples, and ranks them.
# Run again after more arrive, it audits only the new ones.
model:
  factory: ../sample_models/nets.py:small_cnn
  weights: ../sample_models/checkpoints  # or a glob, such as "../runs/*/best.pt"
data:
  path: ../sample_models/digits.npz
preprocessing:
  - normalize: {mean: [0.1307], std: [0.3081]}
threat:
  norm: linf
  epsilon: 0.1
