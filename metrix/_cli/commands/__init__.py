"""The commands. Each checks its flags and files before it does any long work."""
