"""What users bring: errors, files, model sources, chat rendering, data readers and the W&B login."""
