"""Job files and the other files that users write."""
