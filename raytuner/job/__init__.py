"""The job file: its schema, its reader, and the settings that it is split into."""
