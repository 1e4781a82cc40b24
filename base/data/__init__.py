"""Reads users' data (files, logs and a server's records), and renders conversations to tokens."""
