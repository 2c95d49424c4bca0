"""What a deployment needs to run an export. No module here imports torch."""
