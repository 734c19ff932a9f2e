"""`raytuner rehearse`: one rank of a layout runs alone, with its peers faked, to show whether the layout fits."""
