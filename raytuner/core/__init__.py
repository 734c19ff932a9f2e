"""The values that all other packages share: axes, layouts, models, clusters, measurements and their history."""
