"""The valid layouts of a job, and the rules that define them."""
