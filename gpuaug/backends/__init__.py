"""The ways to run a batch of programs. Each is imported only when it is used."""
