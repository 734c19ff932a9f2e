"""A whole run: from a job, through numbered and recorded trials, to the best layout."""
