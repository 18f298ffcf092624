"""Finds out, by a model's behaviour, whether its gradients can be believed."""
