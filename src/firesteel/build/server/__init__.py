"""The compile server: `builds` does the work, `app` speaks HTTP, and `listening` opens the port."""
