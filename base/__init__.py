"""What all other layers share: errors, files, hardware, model sources, data readers and chat rendering."""
