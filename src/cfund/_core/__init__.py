"""Operations as data, the one place where they are intercepted, and reverse mode."""
