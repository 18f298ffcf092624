"""How the search reads a model. None of it is trusted: the judge runs the user's own model."""
