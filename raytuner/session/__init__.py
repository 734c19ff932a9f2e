"""A whole run: it resumes the journal, runs the trials, names the winner and may train with it."""
