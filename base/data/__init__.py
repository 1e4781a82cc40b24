"""Users' data: file readers, logs, records, and conversations rendered to tokens."""
