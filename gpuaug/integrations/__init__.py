"""What trainers need of the loader, so that their users change nothing."""
