"""One classifier under one threat, from clean inputs to records."""
