"""What all other packages share: axes, layouts, clusters, errors, and the readers of users' files."""
