"""What is kept on disk: the journal, and the files that are derived from it."""
