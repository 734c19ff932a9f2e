"""Which layout to try next. Strategies see candidates and results only."""
