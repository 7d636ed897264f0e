"""Tasks and corpora: reading, mixing and scoring them. Host only."""
