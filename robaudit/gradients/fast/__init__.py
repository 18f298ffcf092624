"""A faster copy of the classifier for the search."""
