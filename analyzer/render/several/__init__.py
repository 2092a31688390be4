"""Several models in one table: its rows, its columns, its words and its formats."""
