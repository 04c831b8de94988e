"""Operations as the user ordered them, and their fusion into what a backend runs."""
