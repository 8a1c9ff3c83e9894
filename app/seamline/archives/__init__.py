"""The members of archives, and NumPy's files, which models, samples and the runtime all need."""
