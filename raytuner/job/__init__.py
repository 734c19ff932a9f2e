"""The job file, the settings that it is split into, and the readers of the other files that users write."""
