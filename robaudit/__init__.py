"""A robustness audit for PyTorch classifiers."""
